# @package _global_
# A panel of the judges that pass. It needs data.id, and a column `agent` or data.agent.
studies: [judges]
gate:
  epsilon: 0.1
