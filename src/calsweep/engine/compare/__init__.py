"""Paired differences between each model and a baseline model, in the same source or another."""
