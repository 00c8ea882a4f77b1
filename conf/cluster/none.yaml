# cluster=none: one job after another, in this process.
launcher: none
