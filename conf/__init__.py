"""Config groups in Hydra's layout: the defaults, and presets under sweep/."""
