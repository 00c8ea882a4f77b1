# cluster=torchrun: the ranks that torchrun started share each source.
launcher: torchrun
rank_timeout_s: 120       # after which a rank that is silent, or reads nothing, ends the job
