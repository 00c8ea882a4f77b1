# @package _global_
# Badly calibrated slices among the values and ranges of discover.columns.
studies: [discover]
