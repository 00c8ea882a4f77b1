# @package _global_
# Pass or fail: ECE within 0.05, for the whole and for every slice.
gate:
  epsilon: 0.05
