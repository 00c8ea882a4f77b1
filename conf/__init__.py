"""Config groups in Hydra's layout: the defaults, and ready sweeps under sweep/."""
