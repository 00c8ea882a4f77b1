"""Models ranked by accuracy, but only those that pass their gate."""

import json
from typing import Any

import polars as pl

from calsweep.config import schema
from calsweep.errors import InputError
from calsweep.gate.rules import rules_of
from calsweep.keys.slices import joined
from calsweep.results.frames import Results
from calsweep.results.schema import WHOLE

VERDICTS = ("pass", "inconclusive", "fail")  # from the best; a model has its worst
_OWN = ("rank", "gate", "epsilon", "majority_accuracy", "ece", "worst")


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
    kinds = {"gate": pl.String, "epsilon": pl.Float64, "judged": pl.String}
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
        )
    )
    verdicts = (
        worst_first(checks.filter(is_judged | pl.col("binding"), pl.col("gate").is_not_null()))
        .group_by(keys, maintain_order=True)
        .agg(pl.first("verdict"), worst=_in_words().first())
    )
    passes = (pl.col("verdict") == "pass").fill_null(False)
    board = (
        figures.join(
            verdicts, keys, "full", nulls_equal=True, coalesce=True, maintain_order="left_right"
        )
        .filter(pl.col("accuracy").is_not_null() | ~passes)
        .join(settings, "_0", maintain_order="left")
        .with_columns(
            rank=pl.when(passes)
            .then("accuracy")
            .rank("min", descending=True)
            .over("gate")
            .cast(pl.Int64),
            worst=pl.when(~passes).then("worst"),
        )
        .sort("gate", severity(), -pl.col("accuracy"), nulls_last=True, maintain_order=True)
    )
    shown = "accuracy", "ci_low", "ci_high", "majority_accuracy", "ece", "n", "worst"
    return board.select("rank", *keys, "verdict", *shown, "epsilon", "gate").rename(
        {plain: f"key_{name}" if name in _OWN else name for name, plain in aside.items()}
    )


def worst_first(checks: pl.DataFrame) -> pl.DataFrame:
    """Those that were not skipped."""
    beyond = (pl.col("value") - pl.col("bound")) * pl.when(rule="max").then(1).otherwise(-1)
    judged = checks.filter(pl.col("verdict").is_in(VERDICTS))
    return judged.sort(severity(), beyond, descending=True, nulls_last=True, maintain_order=True)


def severity() -> pl.Expr:
    """Of the column `verdict`: the worse, the higher."""
    return pl.col("verdict").replace_strict(VERDICTS, range(len(VERDICTS)), default=None)


def _in_words() -> pl.Expr:
    place = pl.format(" on {}={}", "slice_by", pl.col("slice").fill_null("null"))
    return pl.concat_str(
        "metric",
        pl.format(" at {}", "param"),
        pl.format(" {}", pl.col("value").round(3)),
        pl.when(pl.col("slice_by") != WHOLE).then(place),
        ignore_nulls=True,
    )


def _gate(config: dict[str, Any]) -> dict[str, Any]:
    gate = schema.Gate(**config["gate"])
    rules, binning = list(map(str, rules_of(gate))), config["binning"]
    parts = [
        " and ".join(rules + ["no drift flag"] * ("drift" in config["studies"])),
        *(f"in each slice by {joined(columns)}" for columns in config["slices"]),
        *[f"from {gate.min_units:,} units"] * (gate.min_units > 1),
        f"under the calibrator {gate.calibrator}",
        f"in {'/'.join(map(str, binning['bins']))} {'/'.join(binning['scheme'])} bins",
        f"at the level {config['bootstrap']['level']:g}",
    ]
    words = ", ".join(parts) if rules else None
    return {"gate": words, "epsilon": gate.epsilon, "judged": gate.calibrator}
