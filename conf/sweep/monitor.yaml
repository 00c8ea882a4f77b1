# @package _global_
# Each period of a log, and an alarm when calibration changes. It needs data.time.
studies: [monitor]
