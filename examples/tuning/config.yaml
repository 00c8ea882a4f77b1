defaults:
  - override hydra/sweeper: optuna
  - _self_

smoothing: 0.0
seed: 0

calsweep:                 # one node of this app's config
  calibrators: [none]
  metrics: [accuracy, ece, nll]
  bootstrap:
    seed: ${seed}

hydra:
  sweeper:
    direction: minimize
    n_trials: 8
    n_jobs: 1
    sampler:
      seed: ${seed}
    params:
      smoothing: interval(0, 0.5)
