# @package _global_
# Logs in which only some rows were verified, and the others have a null outcome.
studies: [verification]
