"""From files and memory to batches of Arrow columns. `source.py` has all that later stages see."""
