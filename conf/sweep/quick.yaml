# @package _global_
# A first look at the model as it is: one pass, nothing fitted, no intervals.
calibrators: [none]
bootstrap:
  resamples: 0
