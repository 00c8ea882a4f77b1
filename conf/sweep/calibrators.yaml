# @package _global_
# Which calibrator helps most? It needs logits or probabilities.
calibrators: [none, temperature, vector, platt, beta, isotonic, histogram]
