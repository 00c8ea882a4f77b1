"""Verdicts on figures, from their intervals. docs/gate.md has the reasons."""
