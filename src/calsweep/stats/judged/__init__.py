"""A judge's verdict on every row, corrected by a few true labels. See docs/judge.md.

The rows with a true label are the job's evaluated ones, so whatever is not corrected here is
computed on them alone.
"""
