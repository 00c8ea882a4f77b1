# @package _global_
# How bad the failures are. It needs a column `severity` or data.severity.
studies: [severity]
