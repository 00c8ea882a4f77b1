# @package _global_
# Accuracy and confidence under conditions. It needs a column `condition`, or data.condition.
studies: [robustness]
