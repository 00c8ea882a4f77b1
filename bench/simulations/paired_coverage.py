"""How often the intervals of all metrics, and of their paired differences, hold the truth.

    python -m simulations.paired_coverage [--trials 1000] [--metrics NAME ...] [--save FILE.csv]

Each setting has a model, a slightly noisier rival on the same rows, and one calibrator, which is
fitted once on rows of its own. Trials are slices, so they share that fit, and the truth is what
`calsweep apply` makes of a large population.
"""

import argparse
import functools
import itertools
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats
from scipy.special import softmax

import calsweep
from calsweep.engine.serving.apply import apply
from calsweep.io.storage.table_file import Output
from common import classifiers, population
from common.report import Aims, markdown
from common.trials import LEAST_COVERAGE, workers

CALIBRATORS = "temperature", "isotonic", "vector", "platt", "histogram", "beta"
SAMPLES = ("plain", 200), ("plain", 2000), ("both", 200), ("both", 2000)
_FIT_ROWS, _TRIALS_A_SEED, _RIVALS_NOISE, _CLIP = 2000, 40, 0.3, 1e-6
_LIGHTER = "bootstrap.resamples=500", "bootstrap.buckets=512"  # the defaults would take hours
_ROUNDING = 1e-6  # the population's probabilities are float32


def with_rival(table: pa.Table, model: classifiers.Model, rng: np.random.Generator) -> pa.Table:
    logits = table["logits"].combine_chunks().flatten().to_numpy()
    noise = _RIVALS_NOISE * model.temperature * rng.standard_normal(len(logits), np.float32)
    noisier = pa.FixedSizeListArray.from_arrays(logits + noise, model.classes)
    rival = table.set_column(table.schema.get_field_index("logits"), "logits", noisier)
    named = {"model": table, "rival": rival}.items()
    return pa.concat_tables(t.append_column("model", pa.repeat(name, len(t))) for name, t in named)


def truths(everyone: pl.DataFrame, model: classifiers.Model, calibrator: str) -> pl.DataFrame:
    """Return the true metrics, from the population's logits and calibrated probabilities."""
    logits = everyone.filter(model="model")["logits"].to_numpy().astype(float)
    true, rows = softmax(logits / model.temperature, axis=1), []
    for (name,), own in everyone.group_by("model"):
        plain = softmax(own["logits"].to_numpy().astype(float), axis=1)
        fitted = own["probs"].list.to_array(model.classes).to_numpy().astype(float)
        views = {
            "none": (plain, plain.argmax(axis=1), plain.max(axis=1)),
            calibrator: (fitted, own["top_class"].to_numpy(), own["top_confidence"].to_numpy()),
        }
        for key, view in views.items():
            rows += [(name, key, *item) for item in population.metrics(true, *view, _CLIP).items()]
    return pl.DataFrame(rows, ["model", "calibrator", "name", "truth"], orient="row")


def measure(
    name: str,
    design: str,
    rows: int,
    calibrator: str,
    trials: int,
    everyone: int = 500_000,
    metrics: Sequence[str] = classifiers.WITH_INTERVALS,
) -> pl.DataFrame:
    model = classifiers.MODELS[name]
    rng = np.random.default_rng(
        [list(classifiers.MODELS).index(name), list(classifiers.DESIGNS).index(design), rows]
    )

    def draw(design: str, rows: int, trials: int) -> pa.Table:
        return with_rival(classifiers.draw(model, design, rows, trials, rng), model, rng)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        fit, large, out, applied = (
            str(Path(folder, each)) for each in ("fit", "large", "out", "applied")
        )
        pq.write_table(draw(design, _FIT_ROWS, 1), fit)
        pq.write_table(draw("plain", everyone, 1), large)
        settings = [
            *classifiers.overrides(design),
            *("device=cpu", "data.by=model", f"data.clip={_CLIP}", f"split.fit_path={fit}"),
            f"calibrators=[none,{calibrator}]",
        ]
        calsweep.run(fit, out, settings)
        apply(out, large, Output(applied, "apply"), None, None, [])
        both = pl.read_parquet(applied).with_columns(pl.read_parquet(large)["logits"])
        truth = truths(both, model, calibrator)

        # Steps leave few distinct confidences, and equal-mass bins of those have no one truth.
        schemes = "width" if calibrator in ("isotonic", "histogram") else "[width,mass]"
        settings += [
            "slices=trial",
            "compare.baseline=model",
            f"binning.scheme={schemes}",
        ]
        settings += _LIGHTER
        settings.append(f"metrics=[{','.join(metrics)}]")
        found = [
            calsweep.evaluate(
                data=draw(design, rows, min(_TRIALS_A_SEED, trials - first)),
                overrides=[*settings, f"bootstrap.seed={rng.integers(2**31)}"],
            )
            for first in range(0, trials, _TRIALS_A_SEED)
        ]
    return _coverage(found, truth).with_columns(
        setting=pl.lit(name), design=pl.lit(design), rows=rows, fitted=pl.lit(calibrator)
    )


def _coverage(found: list[calsweep.Results], truth: pl.DataFrame) -> pl.DataFrame:
    """Measure the coverage of each figure where it is defined: AUROC needs a wrong row."""
    figures = pl.concat(
        [table for each in found for table in (each.metrics, each.comparisons)], how="diagonal"
    )
    figures = figures.filter(pl.col("value").is_not_null(), slice_by="trial").with_columns(
        pl.col("compared").fill_null("alone"),
        name=pl.concat_str("metric", "scheme", separator=" ", ignore_nulls=True),
        other_model=pl.when(compared="model").then("baseline").otherwise("model"),
        other_calibrator=pl.when(compared="calibrator").then("baseline").otherwise("calibrator"),
    )
    keys = ["model", "calibrator", "name"]
    figures = figures.join(truth, on=keys, maintain_order="left").join(
        truth,
        left_on=["other_model", "other_calibrator", "name"],
        right_on=keys,
        suffix="_other",
        maintain_order="left",
    )
    true = pl.col("truth") - pl.when(compared="alone").then(0).otherwise("truth_other")
    covers = true.is_between(pl.col("ci_low") - _ROUNDING, pl.col("ci_high") + _ROUNDING)
    return figures.group_by("compared", *keys, maintain_order=True).agg(
        coverage=covers.fill_null(False).mean(),
        too_high=(true < pl.col("ci_low") - _ROUNDING).mean(),
        width=(pl.col("ci_high") - pl.col("ci_low")).mean(),
    )


def p_values(design: str, rows: int, trials: int) -> np.ndarray:
    table = classifiers.draw(
        classifiers.MODELS["calibrated"], design, rows, trials, np.random.default_rng(0)
    )
    settings = [
        *classifiers.overrides(design),
        "metrics=calibration_p",
        "sweep=quick",
        "device=cpu",
    ]
    return calsweep.evaluate(data=table, overrides=settings).metrics["value"].to_numpy()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--metrics", nargs="+", default=classifiers.WITH_INTERVALS)
    parser.add_argument("--save", help="a CSV file for every setting's figures")
    options, aims = parser.parse_args(), Aims()
    settings = [
        (model, *sample, CALIBRATORS[(first + second) % len(CALIBRATORS)], options.trials)
        for (first, sample), (second, model) in itertools.product(
            enumerate(SAMPLES), enumerate(classifiers.MODELS)
        )
    ]
    nulls = [("plain", 200), ("plain", 20_000), ("weights", 200), ("weights", 2000)]
    with workers() as pool:
        work = functools.partial(measure, metrics=options.metrics)
        results = pl.concat(pool.map(work, *zip(*settings, strict=True)))
        tests = list(
            pool.map(p_values, *zip(*nulls, strict=True), itertools.repeat(options.trials))
        )
    if options.save:
        results.write_csv(options.save)

    print(f"Coverage in % over {len(settings)} settings, {options.trials:,} trials each")
    by_metric = results.with_columns(
        metric=pl.col("name").str.replace(" .*", ""), coverage=pl.col("coverage") * 100
    )
    print(
        markdown(
            by_metric.pivot(
                "compared", index="metric", values="coverage", aggregate_function="min"
            ),
            1,
        )
    )
    aims.at_least("the lowest coverage", results["coverage"].min(), LEAST_COVERAGE)

    print("calibration_p of a calibrated model")
    rows = [
        (
            *null,
            *((found <= level).mean() for level in (0.01, 0.05, 0.5)),
            stats.kstest(found, "uniform").pvalue,
        )
        for null, found in zip(nulls, tests, strict=True)
    ]
    names = ["design", "rows", "≤ 0.01", "≤ 0.05", "≤ 0.5", "p of a test for uniformity"]
    print(markdown(pl.DataFrame(rows, names, orient="row"), 3))
    aims.at_least("the least p of a test for uniformity", min(row[-1] for row in rows), 0.01)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
