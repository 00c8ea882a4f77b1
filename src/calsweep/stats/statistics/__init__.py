"""The statistics that metrics are functions of. `statistic.py` has their one protocol.

Arrays have replicates on their first axis and cells on their last. Where several slices are
measured at once, an axis of slices lies between.
"""
