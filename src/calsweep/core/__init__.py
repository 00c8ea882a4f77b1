"""What every package uses: errors, limits, devices, the settings' types, and the fold."""
