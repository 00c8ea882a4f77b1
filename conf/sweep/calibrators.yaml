# @package _global_
# Which calibrator helps most?
calibrators: [none, temperature, vector, platt, beta, isotonic, histogram]
