"""Verdicts and the leaderboard, as the terminal shows them."""

import math
from collections.abc import Iterator

import polars as pl
from rich.text import Text

from calsweep.core.errors import counted, listing
from calsweep.core.messages import printable
from calsweep.gate.leaderboard import IS_SMALL_SLICE, VERDICTS, worst_first
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import (
    Cells,
    Row,
    Style,
    figure,
    identifying_keys,
    key_text,
    slice_name,
    table,
)
from calsweep.report.wording import (
    RANGE_OF_RANKS,
    UnitCounts,
    place_of,
    rank_of,
    remarks_on,
    rule_of,
)

_STYLE = Style(side_by_side=False, digits=4)
_COLOURS = dict(zip(VERDICTS, ("green", "yellow", "red"), strict=True))
_MOST_CHECKS = 12


def summarise_gates(gates: pl.DataFrame, units: UnitCounts) -> Iterator[Text]:
    """What did not pass, the worst first."""
    keys = identifying_keys(gates, model_keys(gates.columns))
    judged = worst_first(gates)
    doubted, cells = judged.filter(pl.col("verdict") != "pass"), Cells()
    for row in doubted.head(_MOST_CHECKS).iter_rows(named=True):
        label = (*(key_text(row[key]) for key in keys), place_of(row), rule_of(row))
        cells.setdefault(label, {"value": figure(row, _STYLE), "verdict": _verdict(row, units)})
    if cells:
        lines = list(table("Did not pass", [*keys, "slice", "rule"], cells))
        more = len(doubted) - len(cells)
        yield from lines[:-1]
        yield from [Text(f"({more:,} more in the table `gates`)", "dim")] * (more > 0)
    for words, which in (
        ("Skipped, for too few units", IS_SMALL_SLICE),
        ("Skipped drift_streak, for too few turns or units", ~IS_SMALL_SLICE),
    ):
        if skipped := gates.filter(which, verdict="skipped").to_dicts():
            yield Text(
                printable(f"{words}: {listing(dict.fromkeys(map(slice_name, skipped)), 10)}.")
            )
    if verdicts := judged.filter("binding")["verdict"].to_list():
        counts = ", ".join(f"{verdicts.count(verdict):,} {verdict}" for verdict in VERDICTS)
        for verdict, why in ("skipped", ""), ("pooled", ", as too small to judge alone"):
            count = (gates["verdict"] == verdict).sum()
            counts += f"; {count:,} more {verdict}{why}" * bool(count)
        yield Text.assemble(
            ("Gate: ", "bold"),
            (verdicts[0], f"bold {_COLOURS[verdicts[0]]}"),
            f" ({counted(len(verdicts), 'check')}: {counts})",
        )
    elif cells:
        yield Text("No gate is set, so this does not change the exit status.", "dim")


def _verdict(row: Row, units: UnitCounts) -> Text:
    words, bound = "", row["bound"]
    if row["verdict"] == "fail" and math.isfinite(row["value"]):
        words = f": {abs(row['value'] - bound):.3g} beyond the bound"
        if row["ci_strict"] is not None:
            words += f" (at least {abs(row['ci_strict'] - bound):.2g})"
    elif row["rows_needed"]:
        words = f": {units.shortfall(row)}"
        words += ", allowing for the other slices" * (not row["ci_low"] <= bound <= row["ci_high"])
    elif row["value"] is None:
        words = ": there is nothing to judge"
    return Text.assemble((row["verdict"], _COLOURS[row["verdict"]]), words)


def show_leaderboard(board: pl.DataFrame) -> Iterator[Text]:
    keys = model_keys(board.columns, "verdict")
    keys = identifying_keys(board, keys) or ["source"]
    for (gate,), models in board.group_by("gate", maintain_order=True):
        if gate is None:
            yield from _standings("Run without a gate, so not ranked", models, keys)
            continue
        epsilon = models["epsilon"][0]
        yield Text(
            printable(f"{'' if epsilon is None else f'ε = {epsilon:g}. '}The gate is {gate}.")
        )
        yield Text()
        is_passed = pl.col("verdict") == "pass"
        passed, rest = models.filter(is_passed), models.filter(~is_passed)
        if len(passed):
            yield from _standings("Passed, by accuracy", passed, keys)
        elif len(rest):
            yield from (Text("No model passed.", "bold"), Text())
        else:
            yield from (Text("No rule judges a model alone, so none is ranked.", "bold"), Text())
        if (passed["best_rank"] < passed["worst_rank"]).any():
            yield from (Text(RANGE_OF_RANKS, "dim"), Text())
        yield from _standings("Not ranked", rest, keys) if len(rest) else []


def _standings(title: str, models: pl.DataFrame, keys: list[str]) -> Iterator[Text]:
    cells, labels = Cells(), ["rank"] * (models["rank"][0] is not None) + keys
    for row in models.iter_rows(named=True):
        majority, ece = row["majority_accuracy"], row["ece"]
        is_beaten = majority is not None and (row["accuracy"] or 0) <= majority
        columns = {
            "accuracy": figure(row | {"value": row["accuracy"]}, _STYLE),
            "n": Text("" if row["n"] is None else f"{row['n']:,}"),
            "majority class": Text("unknown", "dim")
            if majority is None
            else Text(f"{majority:.4f}" + " (not beaten)" * is_beaten),
            "ece": Text("" if ece is None else f"{ece:.4f}"),
        }
        if row["worst"]:
            verdict = row["verdict"], _COLOURS[row["verdict"]]
            columns["verdict"] = Text.assemble(verdict, printable(f": {row['worst']}"))
        if remarks := remarks_on(row):
            columns["remarks"] = Text(remarks, "yellow")
        row["rank"] = rank_of(row)
        cells[tuple(key_text(row[name]) for name in labels)] = columns
    return table(title, labels, cells, most_rows=len(cells))
