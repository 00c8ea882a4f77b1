# @package _global_
# What is usually reported of a risk model.
metrics: [gap, ece, brier, auroc, cox_slope, cox_intercept, calibration_in_the_large, spiegelhalter_p]
