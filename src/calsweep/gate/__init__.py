"""The stage after measuring: verdicts on figures, from their intervals. See docs/gate.md."""
