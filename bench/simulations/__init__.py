"""Checks of the manual's statistical claims. Each module is a script."""
