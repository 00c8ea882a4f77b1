"""From a summary to what metrics are functions of: one slice's sums, and their replicates.

Arrays have replicates on their first axis and cells on their last. Where several slices are
measured at once, an axis of slices lies between.
"""
