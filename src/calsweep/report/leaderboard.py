"""Models ranked by accuracy, or forecasts by a proper score, if they pass their gate."""

import json
from typing import Any

import numpy as np
import polars as pl

from calsweep.config.forecasts import score_of
from calsweep.core.errors import InputError
from calsweep.core.settings import GateSettings, looks_often
from calsweep.data.keys.predicted import PREDICTED
from calsweep.data.keys.slices import joined
from calsweep.gate.rules import POOLED_ECE, WORSE_BY, has_margins, rules_of
from calsweep.io.results.frames import Results
from calsweep.io.results.schema import DISCOVERED_GAP, WHOLE
from calsweep.studies import flags_of

VERDICTS = ("pass", "inconclusive", "fail")  # from the best; a model has its worst
# A streak is also skipped where the turns are too few for one.
IS_SMALL_SLICE = (pl.col("verdict") == "skipped") & (pl.col("metric") != "drift_streak")

_FIGURES = "accuracy", "ci_low", "ci_high", "majority_accuracy", "ece", "n", "worst"
_CAVEATS = "rows_omitted", "ranked_accuracy", "best_rank", "worst_rank", "slices_skipped"
_COLUMNS = *_FIGURES, "epsilon", "gate", *_CAVEATS, "is_informative"
_OF_FORECASTS = "scoring_rule", "proper_score", "quantile_error", "coverage_error"
_OWN = {"rank", *_COLUMNS} - {"accuracy"}
_SETTINGS: dict[str, Any] = {  # what `_gate` takes from a job's config
    "gate": pl.String,
    "epsilon": pl.Float64,
    "judged": pl.String,
    "scoring_rule": pl.String,
    "is_weighted": pl.Boolean,
    "owes_all": pl.Boolean,
    "own_slicings": pl.List(pl.String),
}


def rank_models(results: Results) -> pl.DataFrame:
    """Make the leaderboard: a row for each model of each job, with a rank if it passes."""
    done = results.jobs.filter(status="done")
    model = results.metrics.columns[: results.metrics.columns.index("calibrator")]
    curves = results.metrics.filter(metric="quantile_coverage")
    levels = dict(curves.group_by("job").agg(pl.col("param").unique().sort()).rows())
    configs = done["job", "config"].rows()
    gates = [_gate(json.loads(config), levels.get(job, [])) for job, config in configs]
    if not any(gate["gate"] for gate in gates):
        raise InputError(
            f"{results.path or 'These results'}: no job here has a gate, so no model can be "
            "ranked. Run them again with one, such as gate.epsilon=0.05."
        )
    # Key columns are set aside under plain names, so that none can meet a column made here.
    aside = {name: f"_{place}" for place, name in enumerate(model)}
    settings = pl.DataFrame(gates, _SETTINGS).with_columns(_0=done["job"])
    keys, is_judged = list(aside.values()), pl.col("calibrator") == pl.col("judged")
    metrics = results.metrics.rename(aside).join(settings, "_0", maintain_order="left")
    checks = results.gates.rename(aside).join(settings, "_0", maintain_order="left")

    def figure(metric: str, column: str = "value") -> pl.Expr:
        """Pick a metric. Where only some rows were verified, the weighted one stands for all."""
        plain, weighted = (pl.col("metric") == name for name in (metric, f"weighted_{metric}"))
        return pl.col(column).filter(weighted | (plain & ~weighted.any()))

    is_ranked_by = pl.col("metric") == pl.col("scoring_rule")

    def ranked_by(column: str) -> pl.Expr:
        of_score = pl.col(column).filter(is_ranked_by).first()
        return pl.coalesce(figure("accuracy", column).first(), of_score)

    figures = (
        metrics.filter(is_judged | pl.col("gate").is_null(), slice_by=WHOLE, slice=WHOLE)
        .group_by(keys, maintain_order=True)
        .agg(
            figure("accuracy").first().alias("accuracy"),
            *map(ranked_by, ("ci_low", "ci_high", "n")),
            figure("majority_accuracy").first().alias("majority_accuracy"),
            figure("ece").max().alias("ece"),
            *(figure(name).first().alias(name) for name in ("quantile_error", "coverage_error")),
            proper_score=pl.col("value").filter(is_ranked_by).first(),
            verifiable=figure("verified_share", "n").max(),
            units=figure("units").first(),
            is_informative=figure("separation", "ci_low").first() > 0,
        )
    )
    bins = results.bins.rename(aside).filter(slice_by=WHOLE, slice=WHOLE)
    binnings = bins.group_by(*keys, "calibrator", "fixed_t", "scheme", "bins").agg(pl.sum("weight"))
    weights = binnings.group_by(keys).agg(pl.max("weight"))
    checks = checks.filter(is_judged | pl.col("binding"), pl.col("gate").is_not_null())
    small = pl.struct("slice_by", "slice").filter(IS_SMALL_SLICE)
    skipped = checks.group_by(keys).agg(slices_skipped=small.n_unique().cast(pl.Int64))
    account = results.account.rename(aside).filter(slice_by=WHOLE, slice=WHOLE)
    account = account.drop("slice_by", "slice")
    has_most = pl.col("units_due") == pl.col("units_due").max().over("gate")
    whole = account.join(settings, "_0").filter(has_most, rows_absent=0)
    verdicts = _verdicts(checks, keys, results.jobs, whole)

    passes = (pl.col("verdict") == "pass").fill_null(False)
    # A score has no worst value that an omitted forecast could be given.
    of_score = pl.when(pl.col("share") > 1 - 1e-9).then(-pl.col("proper_score"))
    merit = pl.coalesce("ranked_accuracy", of_score)
    rank = pl.when(passes).then("merit").rank("min", descending=True).over("gate")
    order = "gate", severity(), -pl.col("merit"), -pl.col("accuracy")
    board = (
        figures.join(
            verdicts, keys, "full", nulls_equal=True, coalesce=True, maintain_order="left_right"
        )
        .join(settings, "_0", maintain_order="left")
        .filter(pl.coalesce("accuracy", "scoring_rule").is_not_null() | ~passes)
        .join(weights, keys, "left", nulls_equal=True, maintain_order="left")
        .join(skipped, keys, "left", nulls_equal=True, maintain_order="left")
        .join(account, keys, "left", nulls_equal=True, maintain_order="left")
        .with_columns(**_coverage())
        .with_columns(merit=merit)
        .with_columns(rank=rank.cast(pl.Int64), worst=pl.when(~passes).then("worst"))
        .sort(order, nulls_last=True, maintain_order=True)
    )
    board = pl.concat(map(_with_rank_limits, board.partition_by("gate") or [board]))
    more = _OF_FORECASTS if board["scoring_rule"].count() else ()
    taken = {*_OWN, *more}
    names = {plain: f"key_{name}" if name in taken else name for name, plain in aside.items()}
    return board.select("rank", *keys, "verdict", *_COLUMNS, *more).rename(names)


def _verdicts(
    checks: pl.DataFrame, keys: list[str], jobs: pl.DataFrame, whole: pl.DataFrame
) -> pl.DataFrame:
    """Give each model its worst verdict, and word the check behind it.

    A pass does not stand if its job has failed since, or if it lacks another job's checks. The
    models in `whole` have as many units as any, and so lack none.
    """
    by_model = worst_first(checks).group_by(keys, maintain_order=True)
    verdicts = by_model.agg(pl.first("verdict"), worst=_in_words().first())
    name = ["metric", "param", "slice_by", "slice"]
    is_shared = pl.col("owes_all") & ~pl.col("own_slicings").list.contains(pl.col("slice_by"))
    shared = checks.filter(is_shared, pl.col("metric") != DISCOVERED_GAP)
    made = shared.select(*keys, "gate", *name).unique()
    # As in absences.py, only models that share a slice of the column are on the same test set.
    rivals = made.filter(pl.struct(keys).n_unique().over("gate", "metric", "slice_by", "slice") > 1)
    slicing = [*keys, "gate", "metric", "slice_by"]
    due = rivals.select(slicing).unique().join(made, slicing, nulls_equal=True)
    lacking = (
        due.select(slicing)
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
    """Work out what each model lacks, by its job's account and beside the largest under its gate.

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
    blank = pl.col("rows_due") - pl.col("n") - pl.col("rows_unlabelled")
    unscored = pl.coalesce(
        pl.when(pl.col("scoring_rule").is_not_null()).then(blank),
        pl.sum_horizontal("rows_invalid", "rows_absent"),
    )
    ranked = pl.coalesce(held * pl.col("accuracy_by_unit"), share * pl.col("accuracy"))
    return {
        "rows_omitted": (unscored + (most - size) * rows / size)
        .fill_nan(None)
        .round()
        .cast(pl.Int64),
        "share": share,
        "ranked_accuracy": ranked.round(12),  # equal counts must tie, in any order of summing
    }


def _with_rank_limits(models: pl.DataFrame) -> pl.DataFrame:
    """Add each model's best and worst rank, by limits for unpaired differences (Newcombe 1998)."""
    ranked = models.drop_nulls("rank")  # they come first
    ends, figure = (pl.col("ci_low").fill_null(0), pl.col("ci_high").fill_null(1)), "accuracy"
    if ranked["proper_score"].count():  # of which less is better
        ends, figure = (pl.col("ci_high").fill_null(np.inf), ends[0]), "proper_score"
    reaches = ((end - pl.col(figure)).abs() * pl.col("share") for end in ends)
    values, below, above = ranked.select("merit", *reaches).to_numpy().T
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
    """Sort the checks with a pass, fail or inconclusive verdict, from the worst."""
    beyond = (pl.col("value") - pl.col("bound")) * pl.when(rule="min").then(-1).otherwise(1)
    judged = checks.filter(pl.col("verdict").is_in(VERDICTS))
    return judged.sort(severity(), beyond, descending=True, nulls_last=True, maintain_order=True)


def severity() -> pl.Expr:
    """Number the column `verdict`: the worse, the higher."""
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


def _gate(config: dict[str, Any], levels: list[float]) -> dict[str, Any]:
    """Read a job's `_SETTINGS` from its config, and the `levels` of its forecasts.

    Jobs whose gates read alike are ranked together.
    """
    gate = GateSettings(**config["gate"])
    rules, binning, bootstrap = rules_of(gate), config["binning"], config["bootstrap"]
    data = config["data"]
    # A model's own answers decide the slices of these, and its own rows the quantiles.
    own = {data[key] for key in ("label", "correct", "prediction")}
    own |= {"abstained", "unanswered", PREDICTED}
    own |= {name for name, bins in config.get("slice_bins", {}).items() if isinstance(bins, int)}
    each = "pooled over the slices" if gate.slices == "pooled" else "in each slice"
    flags = [f"no {flag} flag" for flag in flags_of(config["studies"])]
    parts = [" and ".join([*map(str, rules), *flags])]
    if has_margins(rules):
        baseline = config["compare"]["baseline"]
        names = baseline if isinstance(baseline, list) else [baseline]
        parts.append(f"against {'/'.join(map(str, names))}")
    parts += [f"{each} by {joined(columns)}" for columns in config["slices"]]
    if gate.min_units > 1:
        parts.append(f"from {gate.min_units:,} units")
    parts.append(f"under the calibrator {gate.calibrator}")
    score = score_of(data)
    if score == "wis":  # which only compares at equal levels
        parts.append(f"on the quantiles {'/'.join(f'{level:g}' for level in levels)}")
    elif score:
        parts.append("on whole distributions")
    else:
        bins, schemes = "/".join(map(str, binning["bins"])), "/".join(binning["scheme"])
        parts.append(f"in {bins} {schemes} bins")
    parts.append(f"at the level {bootstrap['level']:g}")
    if looks_often(gate, config["studies"]):
        parts.append("over many looks")
    if bootstrap.get("guard") == "row":
        parts.append("with bootstrap.guard=row")
    return {
        "gate": ", ".join(parts) if rules else None,
        "epsilon": gate.epsilon,
        "judged": gate.calibrator,
        "scoring_rule": score,
        "is_weighted": data["weight"] is not None,
        "owes_all": data.get("due", "all") == "all",
        "own_slicings": [joined(by) for by in config["slices"] if own.intersection(by)],
    }
