# @package _global_
# The most confident rows, and the worst of any slices.
studies: [tail]
