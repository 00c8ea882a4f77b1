# @package _global_
# Every metric as a curve over T, beside the fitted T.
temperatures: [0.5, 0.625, 0.8, 1.0, 1.25, 1.6, 2.0, 2.5, 3.2, 4.0, 5.0]
