# @package _global_
# The gap over the turns of conversations. It needs data.id, and a column `turn` or data.turn.
studies: [drift]
