"""Models ranked by accuracy, but only those that pass their gate."""

import json
from typing import Any

import numpy as np
import polars as pl

from calsweep.core.errors import InputError
from calsweep.core.settings import GateSettings
from calsweep.data.keys.slices import joined
from calsweep.gate.rules import POOLED_ECE, WORSE_BY, has_margins, rules_of
from calsweep.io.results.frames import Results
from calsweep.io.results.schema import DISCOVERED_GAP, WHOLE

VERDICTS = ("pass", "inconclusive", "fail")  # from the best; a model has its worst
# A streak is also skipped where the turns are too few for one.
IS_SMALL_SLICE = (pl.col("verdict") == "skipped") & (pl.col("metric") != "drift_streak")

_FIGURES = "accuracy", "ci_low", "ci_high", "majority_accuracy", "ece", "n", "worst"
_CAVEATS = "rows_omitted", "ranked_accuracy", "best_rank", "worst_rank", "slices_skipped"
_COLUMNS = *_FIGURES, "epsilon", "gate", *_CAVEATS, "is_informative"
_OWN = {"rank", *_COLUMNS} - {"accuracy"}


def rank_models(results: Results) -> pl.DataFrame:
    done = results.jobs.filter(status="done")
    model = results.metrics.columns[: results.metrics.columns.index("calibrator")]
    gates = [_gate(json.loads(config)) for config in done["config"]]
    if not any(gate["gate"] for gate in gates):
        raise InputError(
            f"{results.path}: no job here has a gate, so no model can be ranked. Run them again "
            "with one, such as gate.epsilon=0.05."
        )
    # Key columns are set aside under plain names, so that none can meet a column made here.
    aside = {name: f"_{place}" for place, name in enumerate(model)}
    kinds: dict[str, Any] = {
        "gate": pl.String,
        "epsilon": pl.Float64,
        "judged": pl.String,
        "is_weighted": pl.Boolean,
        "owes_all": pl.Boolean,
        "own_slicings": pl.List(pl.String),
    }
    settings = pl.DataFrame(gates, kinds).with_columns(_0=done["job"])
    keys, is_judged = list(aside.values()), pl.col("calibrator") == pl.col("judged")
    metrics, checks = (
        table.rename(aside).join(settings, "_0", maintain_order="left")
        for table in (results.metrics, results.gates)
    )

    def figure(metric: str, column: str = "value") -> pl.Expr:
        """Where only some rows were verified, the weighted figure stands for them all."""
        plain, weighted = (pl.col("metric") == name for name in (metric, f"weighted_{metric}"))
        return pl.col(column).filter(weighted | (plain & ~weighted.any()))

    figures = (
        metrics.filter(is_judged | pl.col("gate").is_null(), slice_by=WHOLE, slice=WHOLE)
        .group_by(keys, maintain_order=True)
        .agg(
            figure("accuracy").first().alias("accuracy"),
            *(figure("accuracy", name).first() for name in ("ci_low", "ci_high")),
            figure("majority_accuracy").first().alias("majority_accuracy"),
            figure("ece").max().alias("ece"),
            figure("accuracy", "n").first(),
            verifiable=figure("verified_share", "n").max(),
            units=figure("units").first(),
            is_informative=figure("separation", "ci_low").first() > 0,
        )
    )
    weights = (
        results.bins.rename(aside)
        .filter(slice_by=WHOLE, slice=WHOLE)
        .group_by(*keys, "calibrator", "fixed_t", "scheme", "bins")
        .agg(pl.sum("weight"))
        .group_by(keys)
        .agg(pl.max("weight"))
    )
    checks = checks.filter(is_judged | pl.col("binding"), pl.col("gate").is_not_null())
    skipped = checks.group_by(keys).agg(
        slices_skipped=pl.struct("slice_by", "slice")
        .filter(IS_SMALL_SLICE)
        .n_unique()
        .cast(pl.Int64)
    )
    verdicts = (
        worst_first(checks)
        .group_by(keys, maintain_order=True)
        .agg(pl.first("verdict"), worst=_in_words().first())
    )
    account = (
        results.account.rename(aside).filter(slice_by=WHOLE, slice=WHOLE).drop("slice_by", "slice")
    )
    whole = account.join(settings, "_0").filter(
        pl.col("units_due") == pl.col("units_due").max().over("gate"), rows_absent=0
    )
    verdicts = _with_doubts(verdicts, checks, keys, results.jobs, whole)
    passes = (pl.col("verdict") == "pass").fill_null(False)
    board = (
        figures.join(
            verdicts, keys, "full", nulls_equal=True, coalesce=True, maintain_order="left_right"
        )
        .filter(pl.col("accuracy").is_not_null() | ~passes)
        .join(settings, "_0", maintain_order="left")
        .join(weights, keys, "left", nulls_equal=True, maintain_order="left")
        .join(skipped, keys, "left", nulls_equal=True, maintain_order="left")
        .join(account, keys, "left", nulls_equal=True, maintain_order="left")
        .with_columns(**_coverage())
        .with_columns(
            rank=pl.when(passes)
            .then("ranked_accuracy")
            .rank("min", descending=True)
            .over("gate")
            .cast(pl.Int64),
            worst=pl.when(~passes).then("worst"),
        )
        .sort(
            *("gate", severity(), -pl.col("ranked_accuracy"), -pl.col("accuracy")),
            nulls_last=True,
            maintain_order=True,
        )
    )
    board = pl.concat(map(_with_rank_limits, board.partition_by("gate") or [board]))
    return board.select("rank", *keys, "verdict", *_COLUMNS).rename(
        {plain: f"key_{name}" if name in _OWN else name for name, plain in aside.items()}
    )


def _with_doubts(
    verdicts: pl.DataFrame,
    checks: pl.DataFrame,
    keys: list[str],
    jobs: pl.DataFrame,
    whole: pl.DataFrame,
) -> pl.DataFrame:
    """A pass does not stand if its job has failed since, or if it lacks another job's checks.

    The models in `whole` have as many units as any, and so lack none.
    """
    name = ["metric", "param", "slice_by", "slice"]
    is_shared = pl.col("owes_all") & ~pl.col("own_slicings").list.contains(pl.col("slice_by"))
    made = (
        checks.filter(is_shared, pl.col("metric") != DISCOVERED_GAP)
        .select(*keys, "gate", *name)
        .unique()
    )
    # As in absences.py, only models that share a slice of the column are on the same test set.
    rivals = made.filter(pl.struct(keys).n_unique().over("gate", "metric", "slice_by", "slice") > 1)
    due = (
        rivals.select(*keys, "gate", "metric", "slice_by")
        .unique()
        .join(made, [*keys, "gate", "metric", "slice_by"], nulls_equal=True)
    )
    lacking = (
        due.select(*keys, "gate", "metric", "slice_by")
        .unique()
        .join(due.select("gate", *name).unique(), ["gate", "metric", "slice_by"])
        .join(made, [*keys, *name], "anti", nulls_equal=True)
        .join(whole, keys, "anti", nulls_equal=True)
        .sort(name)
        .with_columns(value=pl.lit(None, pl.Float64), rule=pl.lit(None, pl.String))
        .group_by(keys)
        .agg(doubt=pl.format("no {}", _in_words().first()))
    )
    has_failed = pl.col("_0").is_in(jobs.filter(pl.col("status") != "done")["job"].implode())
    doubt = pl.when(has_failed).then(pl.lit("its last run failed")).otherwise("doubt")
    is_doubted = (pl.col("verdict") == "pass") & doubt.is_not_null()
    return verdicts.join(lacking, keys, "left", nulls_equal=True, maintain_order="left").select(
        *keys,
        verdict=pl.when(is_doubted).then(pl.lit("inconclusive")).otherwise("verdict"),
        worst=pl.when(is_doubted).then(doubt).otherwise("worst"),
    )


def _coverage() -> dict[str, pl.Expr]:
    """What each model lacks, by its job's account and beside the largest under its gate.

    Sizes are in units, so that repeats change nothing. What is lacking counts as wrong.
    """
    rows = pl.when(pl.col("gate").is_not_null()).then(pl.coalesce("rows_due", "verifiable", "n"))
    size = pl.when(rows.is_not_null()).then(pl.coalesce("units_due", "units", rows))
    most, weight = size.max().over("gate"), pl.col("weight")
    by_weight = weight / weight.filter(size == size.max()).max().over("gate")
    # Models may scale their weights differently, so those can only lower the share.
    is_weighed = pl.col("is_weighted") & (size < most) & pl.col("verifiable").is_null()
    held = pl.min_horizontal(size / most, pl.when(is_weighed).then(by_weight))
    share = held * (1 - pl.col("missing_share").fill_null(0))
    unscored = pl.sum_horizontal("rows_invalid", "rows_absent")
    return {
        "rows_omitted": (unscored + (most - size) * rows / size).round().cast(pl.Int64),
        "share": share,
        # Equal counts must tie, in whatever order they were summed.
        "ranked_accuracy": pl.coalesce(
            held * pl.col("accuracy_by_unit"), share * pl.col("accuracy")
        ).round(12),
    }


def _with_rank_limits(models: pl.DataFrame) -> pl.DataFrame:
    """Two models are told apart if their difference is beyond Newcombe's unpaired limits."""
    ranked = models.drop_nulls("rank")  # they come first
    limits = pl.col("ci_low").fill_null(0), pl.col("ci_high").fill_null(1)
    reaches = (
        ((end - pl.col("accuracy")).abs() * pl.col("share")).alias(str(at))
        for at, end in enumerate(limits)
    )
    values, below, above = ranked.select("ranked_accuracy", *reaches).to_numpy().T
    best, worst = [], []
    for value, down, up in zip(values, below, above, strict=True):
        best.append(1 + np.count_nonzero(values - value > np.hypot(below, up)))
        worst.append(len(values) - np.count_nonzero(value - values > np.hypot(down, above)))
    unranked = [None] * (len(models) - len(ranked))
    return models.with_columns(
        best_rank=pl.Series(best + unranked, dtype=pl.Int64),
        worst_rank=pl.Series(worst + unranked, dtype=pl.Int64),
    )


def worst_first(checks: pl.DataFrame) -> pl.DataFrame:
    """The checks with a pass, fail or inconclusive verdict, from the worst."""
    beyond = (pl.col("value") - pl.col("bound")) * pl.when(rule="min").then(-1).otherwise(1)
    judged = checks.filter(pl.col("verdict").is_in(VERDICTS))
    return judged.sort(severity(), beyond, descending=True, nulls_last=True, maintain_order=True)


def severity() -> pl.Expr:
    """Of the column `verdict`: the worse, the higher."""
    return pl.col("verdict").replace_strict(VERDICTS, range(len(VERDICTS)), default=None)


def _in_words() -> pl.Expr:
    place = pl.format(" on {}={}", "slice_by", pl.col("slice").fill_null("null"))
    place = pl.when(metric=POOLED_ECE).then(pl.format(" by {}", "slice_by")).otherwise(place)
    return pl.concat_str(
        "metric",
        pl.format(" at {}", pl.col("param").cast(pl.String).str.strip_suffix(".0")),
        pl.when(pl.col("value").is_not_null(), rule=WORSE_BY).then(pl.lit(" worse by")),
        pl.format(" {}", pl.col("value").round(3)),
        pl.when(pl.col("slice_by") != WHOLE).then(place),
        ignore_nulls=True,
    )


def _gate(config: dict[str, Any]) -> dict[str, Any]:
    gate = GateSettings(**config["gate"])
    rules, binning, bootstrap = rules_of(gate), config["binning"], config["bootstrap"]
    data = config["data"]
    # A model's own answers decide the slices of these, and its own rows the quantiles.
    own = {data[key] for key in ("label", "correct", "prediction")} | {"abstained", "unanswered"}
    own |= {name for name, bins in config.get("slice_bins", {}).items() if isinstance(bins, int)}
    each = "pooled over the slices" if gate.slices == "pooled" else "in each slice"
    parts = [
        " and ".join([*map(str, rules), *["no drift flag"] * ("drift" in config["studies"])]),
        *[f"against {_baseline(config['compare']['baseline'])}"] * has_margins(rules),
        *(f"{each} by {joined(columns)}" for columns in config["slices"]),
        *[f"from {gate.min_units:,} units"] * (gate.min_units > 1),
        f"under the calibrator {gate.calibrator}",
        f"in {'/'.join(map(str, binning['bins']))} {'/'.join(binning['scheme'])} bins",
        f"at the level {bootstrap['level']:g}",
        *["with bootstrap.guard=row"] * (bootstrap.get("guard") == "row"),
    ]
    return {
        "gate": ", ".join(parts) if rules else None,
        "epsilon": gate.epsilon,
        "judged": gate.calibrator,
        "is_weighted": data["weight"] is not None,
        "owes_all": data.get("due", "all") == "all",
        "own_slicings": [
            joined(columns) for columns in config["slices"] if own.intersection(columns)
        ],
    }


def _baseline(value: Any) -> str:
    return "/".join(map(str, value)) if isinstance(value, list) else str(value)
