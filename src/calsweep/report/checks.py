"""A gate's checks in words: as sentences, as a table, and as the lines that end a run."""

import math
from collections.abc import Iterator

import polars as pl
from rich.text import Text

from calsweep.core.errors import counted, listing
from calsweep.core.messages import clipped
from calsweep.gate.rules import POOLED_ECE, WORSE_BY, demand
from calsweep.io.results import layout, text
from calsweep.io.results.layout import Cell, Entries, TableRow, TextTable, styled
from calsweep.io.results.schema import ALARM, WHOLE, model_keys
from calsweep.io.results.sides import NEW, OLD
from calsweep.io.results.text import Row, slice_name
from calsweep.report import words
from calsweep.report.leaderboard import IS_SMALL_SLICE, VERDICTS, worst_first

_MOST_IN_TERMINAL, _MOST_DIGITS = 30, 6
_VERBS = {
    "pass": "passes",
    "inconclusive": "is inconclusive",
    "fail": "fails",
    "skipped": "was skipped",
    "pooled": "is not shown to fail",
}


class UnitCounts:
    """How many values of `data.id` a check rests on, and how many more a user would have to get."""

    def __init__(self, metrics: pl.DataFrame) -> None:
        self._place = [*metrics.columns[: metrics.columns.index("calibrator")], "slice_by", "slice"]
        counts = metrics.filter(metric="units").select(*self._place, "value").rows()
        self._counts = {row[:-1]: int(row[-1]) for row in counts}
        self._judged_jobs = set(metrics.filter(metric="true_labels")["job"])

    def of(self, check: Row) -> int | None:
        """Return a check's number of units, or None where each row is one."""
        return self._counts.get(tuple(check[name] for name in self._place))

    def needed(self, check: Row) -> int | None:
        """Return how many units would settle a check, to two significant digits."""
        units = self.of(check)
        if not (units and check["rows_needed"] and check["n"]):
            return None
        return max(units + 1, math.ceil(float(f"{units * check['rows_needed'] / check['n']:.2g}")))

    def shortfall(self, check: Row) -> str:
        """Say what a check with `rows_needed` has, and what would settle it."""
        which = "labelled " if check["job"] in self._judged_jobs else ""
        has, needs = counted(check["n"], f"{which}row"), check["rows_needed"]
        if needed := self.needed(check):
            has, needs = counted(self.of(check) or 0, f"{which}value") + " of data.id", needed
        return f"{has}, and about {needs:,} would settle it"


def not_passed(checks: pl.DataFrame) -> pl.DataFrame:
    """Keep the checks that failed or are inconclusive, the worst first."""
    return worst_first(checks).filter(pl.col("verdict") != "pass")


def in_turns(checks: pl.DataFrame) -> pl.DataFrame:
    """Order checks so that failures come first, and no rule or model waits for another's slices."""
    model = checks.columns[: checks.columns.index("calibrator")]
    turn, is_open = pl.int_range(pl.len()), pl.col("verdict") != "fail"
    is_sliced = pl.col("slice_by") != WHOLE
    in_rule = turn.over(*model, "metric", "param", "rule", is_sliced)
    ordered = checks.sort(is_open, in_rule, is_sliced, maintain_order=True)
    return ordered.sort(is_open, turn.over(model), maintain_order=True)


def place_of(check: Row) -> str:
    return f"pooled by {check['slice_by']}" if check["metric"] == POOLED_ECE else slice_name(check)


def rule_of(check: Row) -> str:
    """Write a check's rule in symbols, as in "|gap| ≤ 0.05"."""
    name = f"|{text.metric_name(check)}|" if check["absolute"] else text.metric_name(check)
    at = "" if check["fixed_t"] is None else f" at T={check['fixed_t']:g}"
    return f"{name} {demand(check['rule'], check['bound'])}{at}"


def sentence(check: Row, units: UnitCounts) -> str:
    """Tell a check of a View in full: who, where, the figure, the rule and any advice."""
    who, where, bound = check["who"], words.place(check), check["bound"]
    what = words.quantity(check) + words.after(check["how"])
    if check["value"] is None:
        side = "either it or the baseline" if check["rule"] == WORSE_BY else "it"
        return f"{who} cannot be judged {where}: {side} has no {what}."
    if check["metric"] == ALARM:
        alarm = f"{'an' if check['value'] else 'no'} alarm was raised{words.after(check['how'])}"
        return f"{who} {_VERBS[check['verdict']]} {where}: {alarm}."
    if check["rule"] != WORSE_BY:
        claim = f"{_figure(check)}, and must be {words.demand(check['rule'], bound)}"
    else:
        claim = f"{_against(check)}, where the rule allows it to be worse by {bound:g}"
    advice = f" It has {units.shortfall(check)}." if check["rows_needed"] else ""
    if check["metric"] == POOLED_ECE and check["verdict"] != "pass":
        advice += " A pooled check can pass, but never fails."
    if check["verdict"] == "pooled":
        advice += " The slice is too small to judge alone."
    return f"{who} {_VERBS[check['verdict']]} {where}: its {what} is {claim}.{advice}"


def _figure(check: Row) -> str:
    """Write a check's value, in enough digits to tell its interval's nearer end from the bound."""
    ends = [end for end in (check["ci_low"], check["ci_high"]) if end is not None]
    nearest = min(ends, key=lambda end: abs(end - check["bound"]), default=None)
    return words.figure(check, min(words.digits_apart(nearest, check["bound"]), _MOST_DIGITS))


def _change(check: Row) -> str:
    """Write how much better or worse than its baseline a figure is, with no sign to read."""
    if check["value"] is None:
        return "undefined"
    if math.isinf(check["value"]):
        return f"infinitely {'worse' if check['value'] > 0 else 'better'}"
    if check["value"] > 0:
        return f"worse by {_figure(check)}"
    digits = min(words.digits_apart(check["ci_high"], check["bound"]), _MOST_DIGITS)
    gain = words.figure(check | {"value": abs(check["value"]), "ci_low": None}, digits)
    change = f"better by {gain}" if check["value"] else "the same"
    if (check["ci_high"] or 0) > 0:
        change += f", but may be worse by {check['ci_high']:.{digits}f}"
    return change


def _against(check: Row) -> str:
    """Write a check beside its baseline, from what `with_baselines` has added."""
    baseline = clipped(check["baseline"] or "the baseline")
    if check[OLD] is None:
        return f"{_change(check)} against {baseline}"
    sides = (abs(check[side]) if check["absolute"] else check[side] for side in (NEW, OLD))
    new, old = words.numbers_apart(*sides)
    return f"{new} against {old} for {baseline}: {_change(check)}"


def briefly(check: Row) -> str:
    """Tell a check in a few words, for a cell of the leaderboard."""
    value = words.figure(check | {"ci_low": None})
    if check["rule"] == WORSE_BY:
        value = f"worse by {value}" if (check["value"] or 0) > 0 else "may be worse"
    return f"{words.quantity(check)}: {value} {words.place(check)}"


def checks_table(caption: str, checks: pl.DataFrame, most: int) -> TextTable:
    """Tabulate checks of a View, in their order."""
    rows: list[TableRow | int] = []
    for row in checks.head(most).iter_rows(named=True):
        rule = f"{words.quantity(row)}: {words.demand(row['rule'], row['bound'])}"
        rule += words.after(row["how"]) + ("" if row["binding"] else " (not binding)")
        value = _against(row) if row["rule"] == WORSE_BY else _figure(row)
        verdict = Cell(row["verdict"], row["verdict"] if row["verdict"] in VERDICTS else "faint")
        rows.append([row["who"], place_of(row), rule, value, verdict])
    if len(checks) > most:
        rows.append(len(checks) - most)
    header = ["Model", "Slice", "Rule", "Value", "Verdict"]
    return TextTable(caption, header, rows, header[:4], "gates")


def open_checks_table(checks: pl.DataFrame) -> TextTable:
    """Tabulate the checks that did not pass, the binding ones first, and count the others."""
    doubted = in_turns(not_passed(checks)).sort(~pl.col("binding"), maintain_order=True)
    caption = f"{len(doubted):,} of {counted(len(checks), 'check')} did not pass."
    if unjudged := (~checks["verdict"].is_in(VERDICTS)).sum():
        caption += f" Of the others, {unjudged:,} had too few rows to be judged alone."
    return checks_table(caption, doubted, layout.MOST_ROWS)


def gate_lines(gates: pl.DataFrame, units: UnitCounts) -> Iterator[Text]:
    """Draw for the terminal what did not pass, what was skipped, and the gate's verdict.

    The checks have what `with_baselines` adds.
    """
    keys = text.identifying_keys(gates, model_keys(gates.columns))
    doubted, entries = in_turns(not_passed(gates)), Entries()
    for row in doubted.head(_MOST_IN_TERMINAL).iter_rows(named=True):
        label = *text.key_texts(row, keys), place_of(row), rule_of(row)
        value = _against(row) if row["rule"] == WORSE_BY else text.figure(row)
        entries.setdefault(label, {"value": value, "verdict": _verdict(row, units)})
    if entries:
        table = layout.pivot("Did not pass", [*keys, "slice", "rule"], entries)
        yield from layout.lines_of(table)
    if more := len(doubted) - len(entries):
        yield styled(f"({more:,} more in the table `gates`)", "faint")
    for reason, which in (
        ("Skipped, for too few units", IS_SMALL_SLICE),
        ("Skipped drift_streak, for too few turns or units", ~IS_SMALL_SLICE),
    ):
        if skipped := gates.filter(which, verdict="skipped").to_dicts():
            yield styled(f"{reason}: {listing(dict.fromkeys(map(slice_name, skipped)), 10)}.")
    if verdicts := worst_first(gates).filter("binding")["verdict"].to_list():
        counts = ", ".join(f"{verdicts.count(verdict):,} {verdict}" for verdict in VERDICTS)
        for verdict, why in ("skipped", ""), ("pooled", ", as too small to judge alone"):
            if count := (gates["verdict"] == verdict).sum():
                counts += f"; {count:,} more {verdict}{why}"
        worst = verdicts[0], f"bold {layout.STYLES[verdicts[0]]}"
        total = counted(len(verdicts), "check")
        yield Text.assemble(("Gate: ", "bold"), worst, f" ({total}: {counts})")
    elif entries:
        yield styled("No gate is set, so this does not change the exit status.", "faint")


def _verdict(check: Row, units: UnitCounts) -> Cell:
    remark, bound = "", check["bound"]
    if check["metric"] == ALARM:
        remark = ": an alarm was raised"
    elif check["verdict"] == "fail" and math.isfinite(check["value"]):
        remark = f": {abs(check['value'] - bound):.3g} beyond the bound"
        if check["ci_strict"] is not None:
            remark += f" (at least {abs(check['ci_strict'] - bound):.2g})"
    elif check["rows_needed"]:
        remark = f": {units.shortfall(check)}"
        if not check["ci_low"] <= bound <= check["ci_high"]:
            remark += ", allowing for the other slices"
    elif check["value"] is None:
        remark = ": there is nothing to judge"
    return Cell(check["verdict"], check["verdict"], remark=remark)
