"""Typed settings, merged from conf/, the user's file and overrides in Hydra's syntax."""
