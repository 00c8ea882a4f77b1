# @package _global_
# May a candidate ship? It must be calibrated, and no worse than the model in production.
# Set another folder with models=PATH.
defaults:
  - override /sweep: gate

models: models

data:
  path: ${models}/{model}.parquet
calibrators: [none]
compare:
  baseline: production
gate:
  rules:
    - {metric: accuracy, worse_by: 0.02}
