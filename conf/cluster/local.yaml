# cluster=local: several workers on this machine, each with its own GPU or share of the cores.
launcher: local
workers: null             # null is one for each GPU, or without any, one for every four cores
