# @package _global_
# Coverage and size of conformal sets.
studies: [conformal]
