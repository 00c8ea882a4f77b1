# cluster=local: several workers on this machine, each with its own GPU or share of the cores.
launcher: local
workers: null             # null is one for each GPU, or without any, one for every four cores
ranks: null               # processes that share each source. With several, `workers` is 1 by default
rank_timeout_s: 120       # after which a rank that is silent, or reads nothing, ends the job
