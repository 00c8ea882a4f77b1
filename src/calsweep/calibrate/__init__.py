"""Fit calibrators, and score rows under them."""
