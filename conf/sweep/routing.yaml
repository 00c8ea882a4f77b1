# @package _global_
# Selectors replayed over tools' answers. It needs data.id, and a column `agent` or data.agent.
studies: [routing]
