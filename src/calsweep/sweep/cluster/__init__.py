"""Where a sweep's jobs run. A launcher attempts them all, and reports each outcome once."""
