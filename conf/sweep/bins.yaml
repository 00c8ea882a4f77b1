# @package _global_
# How much does the answer owe to the binning? 40 binnings, from one pass over the data.
binning:
  bins: [5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 100]
  scheme: [width, mass]
