# @package _global_
# Does its uncertainty tell rows from outside the distribution from its own?
studies: [ood]
