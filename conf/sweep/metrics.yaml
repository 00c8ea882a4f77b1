# @package _global_
# Most metrics, as far as the input supports them. Another list would redo stored jobs.
metrics: [accuracy, confidence, gap, nll, brier, ece, rmsce, mce, debiased_rmsce, ece_floor,
          calibration_p, classwise_ece, sweep_ece, smooth_ece, ks, miscalibration, discrimination,
          uncertainty, auroc, aurc, augrc, majority_accuracy, brier_skill]
