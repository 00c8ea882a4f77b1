"""Coverage and width of intervals from merged levels, beside those from the same rows kept whole.

    python -m simulations.merged_coverage [--trials 500]

A job merges levels only beyond 262,144 rows. Here that is lowered, with the coarsest levels that a
job may have, and with few buckets, so that the larger samples fill them as huge ones do.
"""

import itertools
import sys
import warnings
from unittest import mock

import numpy as np
import polars as pl

import calsweep
from calsweep.engine import budget
from common import classifiers
from common.report import Aims, markdown, read_sizes
from common.trials import LEAST_COVERAGE

MODELS = "nearly calibrated", "overconfident", "95% right, overconfident"
SAMPLES = ("plain", 500), ("both", 2000), ("plain", 30_000)
SETTINGS = [
    "metrics=[ece,rmsce,mce,smooth_ece,ks,miscalibration,auroc,aurc,augrc]",
    "binning.scheme=mass",
    "bootstrap={resamples:500,buckets:256}",
    "calibrators=none",
    "device=cpu",
]
_TRIALS_A_SEED, _FEWEST_LEVELS = 25, 4096


def measure(name: str, design: str, rows: int, trials: int) -> pl.DataFrame:
    model, rng, figures = classifiers.MODELS[name], np.random.default_rng(rows), []
    for seed in range(trials // _TRIALS_A_SEED):
        table = classifiers.draw(model, design, rows, _TRIALS_A_SEED, rng)
        settings = [*SETTINGS, *classifiers.overrides(design), f"bootstrap.seed={seed}"]
        for levels, memory in ("exact", 4), ("merged", 0):
            with mock.patch.object(budget, "FEWEST_LEVELS", _FEWEST_LEVELS):
                results = calsweep.evaluate(
                    data=table, overrides=[*settings, f"memory_gb={memory}"]
                )
            figures.append(results.metrics.drop_nulls("value").with_columns(levels=pl.lit(levels)))
    named = pl.concat_str("metric", "scheme", separator=" ", ignore_nulls=True)
    covers = named.replace_strict(classifiers.truth(model)).is_between("ci_low", "ci_high")
    width = (pl.col("ci_high") - pl.col("ci_low")).mean()
    by_metric = pl.concat(figures).group_by("metric", "levels", maintain_order=True)
    return by_metric.agg(coverage=covers.mean(), width=width).pivot("levels", index="metric")


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    warnings.simplefilter("ignore")
    settings = itertools.product(MODELS, SAMPLES)
    results = pl.concat(measure(model, *sample, trials) for model, sample in settings)
    ratio = pl.col("width_merged") / pl.col("width_exact")
    table = results.group_by("metric", maintain_order=True).agg(
        pl.min("coverage_exact", "coverage_merged"), narrowest=ratio.min(), widest=ratio.max()
    )
    print(f"The lowest coverage in {trials:,} trials, and merged widths over exact ones")
    print(markdown(table, 3))
    aims.at_least("the lowest coverage", table["coverage_merged"].min(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
