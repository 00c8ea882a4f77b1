"""The leaderboard, for the terminal and for a report."""

from collections.abc import Iterator, Sequence

import polars as pl
from rich.text import Text

from calsweep.core.errors import counted
from calsweep.io.results import layout
from calsweep.io.results.layout import Cell, Entries, TableRow, TextTable, stacked, styled
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import Row, decimals, figure, identifying_keys, key_texts
from calsweep.report import words
from calsweep.report.checks import briefly, not_passed
from calsweep.report.leaderboard import severity
from calsweep.report.view import IS_WHOLE, View

_AT_EACH_END = layout.MOST_ROWS // 2  # of a long table
_RANGE_OF_RANKS = "In parentheses: the ranks that the data cannot tell apart."
OF_ABSTENTIONS = "Accuracy counts an abstention as a failure, unless it is a credited hand-off."
_UNGATED = "Run without a gate, so not ranked"


def _cells(model: Row, digits: int) -> dict[str, Cell | str]:
    """Write the figures of a row of the leaderboard, under the terminal's names for them."""
    majority, ece = model["majority_accuracy"], model["ece"]
    rows = "" if model["n"] is None else f"{model['n']:,}"
    if score := model.get("scoring_rule"):
        errors = {name: model[name] for name in ("quantile_error", "coverage_error")}
        cells = {name: "" if one is None else f"{one:.{digits}f}" for name, one in errors.items()}
        return {score: figure(model | {"value": model["proper_score"]}, digits), "n": rows, **cells}
    return {
        "accuracy": figure(model | {"value": model["accuracy"]}, digits),
        "n": rows,
        "majority class": "" if majority is None else f"{majority:.{digits}f}",
        "ece": "" if ece is None else f"{ece:.{max(digits, decimals(ece, 2))}f}",
    }


def _rank(model: Row) -> str:
    rank, best, worst = model["rank"], model["best_rank"], model["worst_rank"]
    return f"{rank or ''}" if best == worst else f"{rank} ({best} to {worst})"


def _has_ranges(board: pl.DataFrame) -> bool:
    return (board["best_rank"] < board["worst_rank"]).any()


def _remarks(model: Row) -> str:
    remarks = []
    if omitted := model["rows_omitted"]:
        remarks.append(f"{counted(omitted, 'row')} omitted")
    if model.get("scoring_rule"):
        if omitted and model["verdict"] == "pass":
            remarks[0] += ", so not ranked"
    elif model["rank"] and abs(model["ranked_accuracy"] - model["accuracy"]) >= 0.0005:
        ranked = f"ranked at {model['ranked_accuracy']:.3f}"
        unit_by_unit = f"{ranked}, with each unit counted once"
        remarks = [f"{remarks[0]}, so {ranked}" if remarks else unit_by_unit]
    if skipped := model["slices_skipped"]:
        remarks.append(f"{counted(skipped, 'slice')} skipped")
    if model["is_informative"] is False:
        remarks.append("confidence not shown to be informative")
    return "; ".join(remarks)


def leaderboard_lines(board: pl.DataFrame) -> Iterator[Text]:
    """Draw the leaderboard for the terminal: under each gate, those that passed and the rest."""
    keys = identifying_keys(board, model_keys(board.columns, "verdict")) or ["source"]
    for (gate,), models in board.group_by("gate", maintain_order=True):
        if gate is None:
            yield from stacked(_standings(_UNGATED, models, keys))
            continue
        epsilon = models["epsilon"][0]
        lead = "" if epsilon is None else f"ε = {epsilon:g}. "
        yield from (styled(f"{lead}The gate is {gate}."), Text())
        passed, rest = models.filter(verdict="pass"), models.filter(pl.col("verdict") != "pass")
        if passed.is_empty():
            why = "No rule judges a model alone, so none is ranked."
            yield from (styled("No model passed." if len(rest) else why, "heading"), Text())
        ranked_by = models.row(0, named=True).get("scoring_rule") or "accuracy"
        yield from stacked(_standings(f"Passed, by {ranked_by}", passed, keys))
        if _has_ranges(passed):
            yield from (styled(_RANGE_OF_RANKS, "faint"), Text())
        yield from stacked(_standings("Not ranked", rest, keys))


def _standings(caption: str, models: pl.DataFrame, keys: list[str]) -> TextTable:
    labels = ["rank", *keys] if models["rank"].count() else keys
    entries: Entries = {}
    for row in models.iter_rows(named=True):
        cells = _cells(row, 4)
        majority = row["majority_accuracy"]
        if majority is not None and (row["accuracy"] or 0) <= majority:
            cells["majority class"] = f"{cells['majority class']} (not beaten)"
        if row["worst"]:
            cells["verdict"] = Cell(row["verdict"], row["verdict"], remark=f": {row['worst']}")
        if remarks := _remarks(row):
            cells["remarks"] = Cell(remarks, "caution")
        entries[key_texts(row | {"rank": _rank(row)}, labels)] = cells
    return layout.without_empty_columns(layout.pivot(caption, labels, entries, len(entries)))


def leaderboard_table(board: pl.DataFrame, view: View) -> TextTable:
    """Tabulate for a report the models under one gate, without the columns that are empty."""
    caption = f"{_UNGATED}."
    if board["gate"][0] is not None:
        signed = set(view.gates.filter("absolute")["metric"])
        sliced = set(view.metrics.filter(~IS_WHOLE)["metric"])
        caption = words.gate_of(view.configs[board["job"][0]], signed, sliced)
    if _has_ranges(board):
        caption += f" {_RANGE_OF_RANKS}"
    if len(view.logged_abstentions()):
        caption += f" {OF_ABSTENTIONS}"
    doubted = not_passed(view.checks()).unique("who", keep="first")
    worst = {check["who"]: briefly(check) for check in doubted.to_dicts()}
    ordered = board.sort(severity(), "rank", "ece", maintain_order=True)
    rows: list[TableRow] = []
    for row in (view.in_sweep_order(board) if view.sweep_key else ordered).to_dicts():
        verdict, figures = row["verdict"] or "", map(str, _cells(row, 3).values())
        why = worst.get(row["who"], "") if row["worst"] else ""
        rows.append([_rank(row), row["who"], Cell(verdict, verdict), *figures, why, _remarks(row)])
    accuracy, ece = (words.title(view.weighted + name) for name in ("accuracy", "ece"))
    header = ["Rank", "Model", "Verdict", accuracy, "Rows", "Majority class", ece]
    if score := board.row(0, named=True).get("scoring_rule"):
        header[3:] = words.title(score), "Rows", "Quantile error", "Coverage error"
    header += ["Worst check", "Remarks"]
    shown, wrapping = cut(rows), ("Model", "Worst check", "Remarks")
    return layout.without_empty_columns(TextTable(caption, header, shown, wrapping, "gates"))


def cut(rows: list[TableRow]) -> Sequence[TableRow | int]:
    """Leave out the middle of a long table, unless that is a single row."""
    is_long = len(rows) > 2 * _AT_EACH_END + 1
    return layout.shortened(rows, _AT_EACH_END, _AT_EACH_END) if is_long else rows
