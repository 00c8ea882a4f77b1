# @package _global_
# For results that will be published: more metrics, both schemes, and steadier interval ends.
metrics: [accuracy, confidence, gap, ece, rmsce, mce, nll, brier]
binning:
  scheme: [width, mass]
bootstrap:
  resamples: 10000
  buckets: 8192
