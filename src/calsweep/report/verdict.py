"""What the page says first: the verdict, in sentences and a table."""

import math
from typing import Any, NamedTuple

import polars as pl

from calsweep.errors import counted
from calsweep.gate.leaderboard import VERDICTS, rank_models, severity, worst_first
from calsweep.report.picture import spelled
from calsweep.report.view import AS_IT_IS, View
from calsweep.results.frames import Results
from calsweep.results.schema import WHOLE

_MOST_SENTENCES, _MOST_BEST, _MOST_WORST, _MOST_CALIBRATORS = 8, 10, 15, 3

Row = dict[str, Any]


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]  # one with a single cell stands for those left out


class Verdict(NamedTuple):
    word: str  # one of VERDICTS, or "ungated"
    headline: str
    sentences: list[str]
    tables: list[Table]


def verdict_of(results: Results, view: View) -> Verdict:
    if not view.configs:
        return Verdict("fail", "No job has finished, so there is nothing to judge.", [], [])
    gates = (config["gate"] for config in view.configs.values())
    if not any(gate["epsilon"] is not None or gate["rules"] for gate in gates):
        return _ungated(view)
    board = rank_models(results)
    keys = board.columns[board.columns.index("source") + 1 : board.columns.index("verdict")]
    board = view.named(board.rename(dict(zip(keys, view.keys.values(), strict=True))))
    verdicts = board["verdict"].drop_nulls().to_list()
    binding = worst_first(view.gates.filter("binding"))["verdict"]
    counts = {word: verdicts.count(word) for word in VERDICTS}
    headline = f"{counts['pass']:,} of {counted(len(verdicts), 'model')} passed the gate."
    if len(verdicts) == 1:
        headline = {"pass": "The model passed the gate.", "fail": "The model failed the gate."}.get(
            verdicts[0], "The gate is inconclusive: the model has not passed."
        )
    elif counts["pass"] < len(verdicts):
        headline += f" Failed: {counts['fail']:,}. Inconclusive: {counts['inconclusive']:,}."
    tables = [_leaderboard(own) for _, own in board.group_by("gate", maintain_order=True)]
    word = binding[0] if len(binding) else "inconclusive"
    return Verdict(word, headline, _failures(view.gates.filter("binding")), tables)


def _ungated(view: View) -> Verdict:
    rows, name = view.of(view.headline), spelled(view.headline)
    hows = rows["how"].unique(maintain_order=True)[:_MOST_CALIBRATORS].to_list()
    figures = {(row["who"], row["how"]): _figure(row) for row in rows.iter_rows(named=True)}
    beside = (
        view.judged(view.of("accuracy", "weighted_accuracy"))
        if view.headline != "accuracy"
        else rows.clear()
    )
    accuracy = {row["who"]: [_figure(row)] for row in beside.iter_rows(named=True)}
    lines = [
        [who, *accuracy.get(who, [""] * bool(accuracy)), *(figures.get((who, h), "") for h in hows)]
        for who in rows["who"].unique(maintain_order=True)
    ]
    header = ["Model", *["Accuracy"] * bool(accuracy)]
    header += [name if how == AS_IT_IS else f"{name} after {how}" for how in hows]
    table = Table(
        "The worst first, with intervals in brackets.", header, _cut(lines, _MOST_WORST, 5)
    )
    advice = "For a verdict, run again with a bound, such as gate.epsilon=0.05."
    sentences = [*_failures(view.gates.filter(verdict="fail")), advice]
    return Verdict("ungated", "No gate was set, so nothing passes or fails.", sentences, [table])


def _leaderboard(board: pl.DataFrame) -> Table:
    gate, epsilon = board["gate"][0], board["epsilon"][0]
    caption = "Run without a gate, so not ranked."
    if gate is not None:
        caption = ("" if epsilon is None else f"ε = {epsilon:g}. ") + f"The gate is {gate}."
    lines = [
        [
            str(row["rank"] or "–"),
            row["who"],
            row["verdict"] or "",
            _figure(row | {"value": row["accuracy"]}),
            *(
                "" if row[name] is None else f"{row[name]:.3f}"
                for name in ("majority_accuracy", "ece")
            ),
            row["worst"] or "",
        ]
        for row in board.sort(
            severity(),
            "rank",
            "ece",
            maintain_order=True,
        ).iter_rows(named=True)
    ]
    header = ["Rank", "Model", "Verdict", "Accuracy", "Majority class", "ECE", "Worst figure"]
    used = [place for place in range(len(header)) if any(line[place] for line in lines)]
    lines = [[line[place] for place in used] for line in lines]
    return Table(caption, [header[place] for place in used], _cut(lines, _MOST_BEST, _MOST_WORST))


def _cut(lines: list[list[str]], first: int, last: int) -> list[list[str]]:
    if (between := len(lines) - first - last) < 2:
        return lines
    return [*lines[:first], [f"{between:,} more"], *lines[-last:]]


def _failures(checks: pl.DataFrame) -> list[str]:
    """Each model's worst comes before any model's second worst."""
    doubted = worst_first(checks).filter(pl.col("verdict") != "pass")
    figure = "who", "how", "slice_by", "slice", "metric", "param", "rule"  # under any binning
    doubted = doubted.unique(figure, keep="first", maintain_order=True)
    order = pl.col("verdict") != "fail", pl.int_range(pl.len()).over("who")
    shown = doubted.sort(order, maintain_order=True).head(_MOST_SENTENCES)
    more = len(doubted) - len(shown)
    rest = f"The table gates has {counted(more, 'more check')} that did not pass."
    return [*map(_sentence, shown.iter_rows(named=True)), *[rest] * bool(more)]


def _sentence(check: Row) -> str:
    value = "null" if check["slice"] is None else check["slice"]
    where = "as a whole" if check["slice_by"] == WHOLE else f"where {check['slice_by']} is {value}"
    what = "absolute " * bool(check["absolute"]) + spelled(check["metric"])
    what += "" if check["param"] is None else f" at {check['param']:g}"
    what += "" if check["how"] == AS_IT_IS else f" after {check['how']}"
    bound = f"{'at most' if check['rule'] == 'max' else 'at least'} {check['bound']:g}"
    if check["value"] is None:
        return f"{check['who']} cannot be judged {where}: it has no {what}."
    found = f"{where}: its {what} is {_figure(check)}, and must be {bound}."
    if check["verdict"] == "fail":
        return f"{check['who']} fails {found}"
    if needed := check["rows_needed"]:
        found += f" It has {counted(check['n'], 'row')}; about {needed:,} would settle it."
    return f"{check['who']} is inconclusive {found}"


def _figure(row: Row) -> str:
    if row["value"] is None:
        return "undefined"
    value = f"{row['value']:.3f}" if math.isfinite(row["value"]) else "infinite"
    return (
        value if row["ci_low"] is None else f"{value} [{row['ci_low']:.3f}, {row['ci_high']:.3f}]"
    )
