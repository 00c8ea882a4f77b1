# @package _global_
# Repeated runs of the same tasks. It needs data.id, and uses data.actions and data.resources.
studies: [repeats]
