"""Loads the three extensions in every process that has this folder on its path."""

import coverage_gap
import lateness
import normal

__all__ = ["coverage_gap", "lateness", "normal"]
