"""How often 95% intervals hold the truth, and how wide ECE's is beside the percentile interval.

python -m simulations.interval_coverage [--trials 2000] [--save FILE.csv]
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import softmax

import calsweep
from common import classifiers
from common.report import Aims, markdown
from common.trials import LEAST_COVERAGE, workers

WIDEST = 1.3
_SWEEP = [
    "metrics=[accuracy,confidence,gap,nll,brier,ece,rmsce,mce]",
    "binning.scheme=[width,mass]",
]
_TRIALS_A_SEED = 50


def intervals(table: pa.Table, design: str, seed: int, *more: str) -> pl.DataFrame:
    """Each trial's intervals, named as in classifiers.truth."""
    settings = [*classifiers.overrides(design), f"bootstrap.seed={seed}", "device=cpu", *more]
    # The temperature's interval comes from a run of its own, which spares the other metrics.
    with warnings.catch_warnings(action="ignore"):
        plain = calsweep.evaluate(data=table, overrides=[*settings, *_SWEEP, "calibrators=none"])
        scaled = calsweep.evaluate(
            data=table,
            overrides=[
                *settings,
                "calibrators=temperature",
                "metrics=temperature",
                "binning.bins=1",
            ],
        )
    name = pl.concat_str("metric", "scheme", separator=" ", ignore_nulls=True).alias("name")
    metrics = pl.concat([plain.metrics, scaled.metrics]).select(name, "ci_low", "ci_high")
    bins = plain.bins.filter(pl.col("scheme") == "width", pl.col("n") > 0)
    return pl.concat(
        [metrics, bins.select(pl.format("bin {} width", "bin").alias("name"), "ci_low", "ci_high")]
    )


def percentile_intervals(table: pa.Table, trials: int, rng: np.random.Generator) -> pl.DataFrame:
    """The textbook interval of ECE, from rows resampled with replacement."""
    rows = len(table) // trials
    logits = table["logits"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    confidence = softmax(logits.astype(np.float64), axis=1).max(axis=1)
    residual = confidence - (logits.argmax(axis=1) == table["label"].to_numpy())
    bins = (np.arange(1, classifiers.BINS) / classifiers.BINS).searchsorted(confidence)
    by_bin = (np.eye(classifiers.BINS)[bins] * residual[:, None]).reshape(trials, rows, -1)
    times_drawn = [np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(1000)]
    replicates = np.abs(np.array(times_drawn, float) @ by_bin).sum(axis=-1) / rows
    low, high = np.quantile(replicates, [0.025, 0.975], axis=1)
    return pl.DataFrame({"name": "percentile", "ci_low": low, "ci_high": high})


def measure(model: str, design: str, rows: int, trials: int, *more: str) -> pl.DataFrame:
    """The coverage and the mean width of each interval. A missing interval is a miss."""
    rng = np.random.default_rng(
        [list(classifiers.MODELS).index(model), list(classifiers.DESIGNS).index(design), rows]
    )

    def batches() -> Iterator[pl.DataFrame]:
        for first in range(0, trials, _TRIALS_A_SEED):
            count = min(_TRIALS_A_SEED, trials - first)
            table = classifiers.draw(classifiers.MODELS[model], design, rows, count, rng)
            yield intervals(table, design, int(rng.integers(2**31)), *more)
            if design == "plain":
                yield percentile_intervals(table, count, rng)

    truth = classifiers.truth(classifiers.MODELS[model])
    truth = truth | {"percentile": truth["ece width"]}
    true = pl.col("name").replace_strict(truth, default=None).round(12)
    return (
        pl.concat(batches())
        .with_columns(covers=true.is_between("ci_low", "ci_high").fill_null(False))
        .group_by(pl.col("name").str.replace(r"bin \d+ width", "bins"), maintain_order=True)
        .agg(coverage=pl.mean("covers"), width=(pl.col("ci_high") - pl.col("ci_low")).mean())
        .with_columns(model=pl.lit(model), design=pl.lit(design), rows=rows)
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--save", help="a CSV file for every setting's figures")
    options = parser.parse_args()
    samples = [*itertools.product(classifiers.DESIGNS, (200, 2000)), ("plain", 20_000)]
    settings = [(model, *each, options.trials) for each in samples for model in classifiers.MODELS]
    with workers() as pool:
        results = pl.concat(pool.map(measure, *zip(*settings, strict=True)))
    if options.save:
        results.write_csv(options.save)

    ours = results.filter(pl.col("name") != "percentile")
    print(
        f"Lowest coverage in % over {len(classifiers.MODELS)} models, "
        f"{options.trials:,} trials each"
    )
    lowest = ours.group_by("name", "design", "rows", maintain_order=True).agg(
        pl.min("coverage") * 100
    )
    print(markdown(lowest.pivot("name", index=["design", "rows"], values="coverage"), 1))

    pair = [results.filter(name=name, design="plain") for name in ("ece width", "percentile")]
    widths = pair[0].join(
        pair[1], on=["model", "rows"], suffix="_percentile", maintain_order="left"
    )
    widths = widths.select(
        "model",
        "rows",
        "coverage",
        "coverage_percentile",
        ratio=pl.col("width") / pl.col("width_percentile"),
    )
    print("ECE beside the percentile interval, on plain rows")
    print(markdown(widths, 3))

    aims = Aims()
    aims.at_least("the lowest coverage", ours["coverage"].min(), LEAST_COVERAGE)
    valid = widths.filter(pl.col("rows") >= 2000, pl.col("coverage_percentile") >= LEAST_COVERAGE)
    if len(valid):
        aims.at_most("ECE's width over a valid percentile interval's", valid["ratio"].max(), WIDEST)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
