"""Stored calibrators on new predictions: `calsweep apply` and `calsweep.calibrator`."""
