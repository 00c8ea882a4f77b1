# @package _global_
# Calibration over training: every checkpoint of every run, under both sides of the bins' edges.
# Set another folder with runs=PATH.
defaults:
  - override /cluster: local

runs: runs

data:
  path: ${runs}/seed_{seed}/step_{step}.parquet
binning:
  bins: [10, 15, 30]

hydra:
  sweeper:
    params:
      binning.closed: left,right
