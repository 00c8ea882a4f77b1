"""The YAML that Hydra composes: the defaults, and ready sweeps under sweep/."""
