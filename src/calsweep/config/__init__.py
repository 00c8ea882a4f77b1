"""Typed settings, composed by Hydra from conf/, the user's file and overrides."""
