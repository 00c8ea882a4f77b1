"""What every report says: the verdict in sentences and a table, and what went wrong."""

import collections
from typing import NamedTuple

import polars as pl

from calsweep.core.errors import counted
from calsweep.gate.leaderboard import VERDICTS, rank_models, severity, worst_first
from calsweep.gate.rules import POOLED_ECE, WORSE_BY
from calsweep.io.results.frames import Results
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.findings import Finding, Findings
from calsweep.report.picture import unfixed
from calsweep.report.view import IS_WHOLE, View, combined_names
from calsweep.report.wording import (
    RANGE_OF_RANKS,
    UnitCounts,
    of_stale_results,
    rank_of,
    remarks_on,
)
from calsweep.report.words import figure
from calsweep.studies import HIGHER_IS_BETTER

_MOST_SENTENCES, _MOST_BEST, _MOST_WORST, _MOST_CALIBRATORS = 6, 10, 15, 3
_MOST_MESSAGES, _ENDS_OF_A_SWEEP = 30, 25
_OF_ONE = {
    "pass": "The model passed the gate.",
    "inconclusive": "The gate is inconclusive: the model has not passed.",
    "fail": "The model failed the gate.",
}
_OF_COMBINED = {
    "pass": "passed the gate",
    "inconclusive": "has not passed the gate, which is inconclusive",
    "fail": "failed the gate",
}
_OF_ABSTENTIONS = "Accuracy counts an abstention as a failure, unless it is a credited hand-off. "
_VERBS = {
    "pass": "passes",
    "inconclusive": "is inconclusive",
    "fail": "fails",
    "skipped": "was skipped",
    "pooled": "is not shown to fail",
}


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]  # one with a single cell stands for those left out


class Verdict(NamedTuple):
    word: str  # one of VERDICTS, or "ungated"
    headline: str
    sentences: list[str]  # on the checks that did not pass
    findings: list[Finding]
    glossary: str
    tables: list[Table]


def verdict_of(results: Results, view: View) -> Verdict:
    """With jobs that did not finish, it says first that it is incomplete."""
    if not view.configs:
        return Verdict("fail", "No job has finished, so there is nothing to judge.", [], [], "", [])
    findings = Findings(view) if len(view.metrics) else None
    if view.is_gated:
        word, headline, sentences, tables = _gated(results, view)
    else:
        word, headline = "ungated", findings.headline() if findings else "Nothing was measured."
        sentences, tables = _failures(view.gates.filter(verdict="fail"), view), [_figures(view)]
    details = findings.details(word) if findings else []
    glossary = words.WHAT_ECE_IS * view.metrics["metric"].str.ends_with("ece").any()
    if len(unfinished := results.jobs.filter(pl.col("status") != "done")):
        if word == "pass":
            word, headline = "inconclusive", "The gate is not passed until all do."
        headline = f"Incomplete, as {counted(len(unfinished), 'job')} did not finish. {headline}"
        sentences = of_stale_results(results.jobs) + sentences
    return Verdict(word, headline, sentences, details, glossary, tables)


def problems(results: Results) -> list[str]:
    unfinished = results.jobs.filter(pl.col("status") != "done")
    errors = unfinished.select("source", pl.col("error").fill_null("It is being written.")).rows()
    return _some([text if text.startswith(job) else f"{job}: {text}" for job, text in errors])


def warnings(results: Results) -> list[str]:
    done, sources = results.jobs.filter(status="done"), collections.defaultdict(list)
    for source, texts in done.select("source", "warnings").rows():
        for text in texts:
            sources[text].append(source)
    return _some(
        [
            f"{counted(len(of_text), 'job') if len(of_text) > 1 else of_text[0]}: {text}"
            if len(done) > 1
            else text
            for text, of_text in sources.items()
        ]
    )


def _some(messages: list[str]) -> list[str]:
    more = len(messages) - _MOST_MESSAGES
    return messages[:_MOST_MESSAGES] + [f"There are {more:,} more of these."] * (more > 0)


def _gated(results: Results, view: View) -> tuple[str, str, list[str], list[Table]]:
    board = rank_models(results)
    keys = model_keys(board.columns, "verdict")
    board = view.named(board.rename(dict(zip(keys, view.keys.values(), strict=True))))
    combined = combined_names(*view.configs.values())
    is_combined = pl.col("who").str.contains_any(combined) if combined else pl.lit(False)
    board = board.filter(~is_combined)
    verdicts = board["verdict"].drop_nulls().to_list()
    checks, is_ruled = view.gates.filter("binding"), pl.col("metric") != "panel_size"
    binding = worst_first(checks)
    word = next(iter(binding["verdict"]), "inconclusive")
    passed, doubted, failed = map(verdicts.count, VERDICTS)
    headline = f"{passed:,} of {counted(len(verdicts), 'model')} passed the gate."
    if all("judges" in config["studies"] for config in view.configs.values()):
        headline = (
            f"{passed:,} of {counted(len(verdicts), 'judge')} passed the gate, and get a vote."
        )
        checks = view.judged(view.gates.filter(is_ruled))
    elif len(verdicts) == 1:
        headline = _OF_ONE[word]
    elif doubted or failed:
        headline += f" Failed: {failed:,}. Inconclusive: {doubted:,}."
    of_combined = next(iter(binding.filter(is_combined, is_ruled)["verdict"]), None)
    if of_combined and (of_combined != "pass" or not verdicts):
        outcome = f"{words.capitalised(combined[0])} {_OF_COMBINED[of_combined]}."
        headline = f"{outcome} Taken alone, {headline}" if len(verdicts) > 1 else outcome
    tables = [_leaderboard(own, view) for own in board.partition_by("gate")]
    return word, headline, _failures(checks, view), tables


def _figures(view: View) -> Table:
    """Of many calibrators, it shows the first and the best."""
    rows = unfixed(view.of(view.headline))
    rows = rows.filter(pl.col("param").eq_missing(pl.max("param")))
    rows = view.in_sweep_order(rows) if view.sweep_key else rows
    means = rows.group_by("how", maintain_order=True).agg(pl.mean("value"))
    by_merit = means[1:].sort(
        "value", descending=view.headline in HIGHER_IS_BETTER, nulls_last=True
    )
    hows = [*means["how"][:1], *by_merit["how"]][:_MOST_CALIBRATORS]
    name = words.described(view.headline, rows["param"][0] if len(rows) else None)
    columns = {
        words.spelled(metric): view.judged(view.of(metric))
        for metric in (f"{view.weighted}accuracy", f"{view.weighted}confidence")
        if metric != view.headline
    } | {name + words.after(how): rows.filter(how=how) for how in hows}
    cells = {
        words.capitalised(title): {row["who"]: figure(row) for row in own.to_dicts()}
        for title, own in columns.items()
        if len(own)
    }
    models = rows["who"].unique(maintain_order=True)
    lines = [[who, *(own.get(who, "") for own in cells.values())] for who in models]
    caption = "The worst first. " * (len(lines) > 1 and not view.sweep_key)
    caption += _OF_ABSTENTIONS * bool(len(view.logged_abstentions()))
    caption += "Of the calibrators, these did best." * (len(means) > len(hows))
    return Table(caption.strip(), ["Model", *cells], _cut(lines, view, _MOST_WORST, _MOST_BEST))


def _leaderboard(board: pl.DataFrame, view: View) -> Table:
    caption = "Run without a gate, so not ranked."
    if board["gate"][0] is not None:
        signed = set(view.gates.filter("absolute")["metric"])
        sliced = set(view.metrics.filter(~IS_WHOLE)["metric"])
        caption = words.gate_of(view.configs[board["job"][0]], signed, sliced)
    caption += f" {RANGE_OF_RANKS}" * (board["best_rank"] < board["worst_rank"]).any()
    caption += f" {_OF_ABSTENTIONS}".rstrip() * bool(len(view.logged_abstentions()))
    doubted = worst_first(view.checks()).filter(pl.col("verdict") != "pass")
    worst = {row["who"]: _briefly(row) for row in doubted.unique("who", keep="first").to_dicts()}
    ordered = board.sort(severity(), "rank", "ece", maintain_order=True)
    lines = [
        [
            rank_of(row),
            row["who"],
            row["verdict"] or "",
            figure(row | {"value": row["accuracy"]}),
            "" if row["n"] is None else f"{row['n']:,}",
            *(
                "" if row[name] is None else f"{row[name]:.3f}"
                for name in ("majority_accuracy", "ece")
            ),
            worst.get(row["who"], "") * bool(row["worst"]),
            remarks_on(row),
        ]
        for row in (view.in_sweep_order(board) if view.sweep_key else ordered).to_dicts()
    ]
    accuracy, ece = (
        words.capitalised(words.spelled(view.weighted + name)) for name in ("accuracy", "ece")
    )
    header = ["Rank", "Model", "Verdict", accuracy, "Rows", "Majority class", ece]
    header += ["Worst check", "Remarks"]
    used = [place for place in range(len(header)) if any(line[place] for line in lines)]
    lines = [[line[place] for place in used] for line in lines]
    return Table(
        caption, [header[place] for place in used], _cut(lines, view, _MOST_BEST, _MOST_WORST)
    )


def _cut(lines: list[list[str]], view: View, first: int, last: int) -> list[list[str]]:
    first, last = (_ENDS_OF_A_SWEEP,) * 2 if view.sweep_key else (first, last)
    if (between := len(lines) - first - last) < 2:
        return lines
    return [*lines[:first], [f"{between:,} more"], *lines[-last:]]


def _failures(checks: pl.DataFrame, view: View) -> list[str]:
    """Round-robin over the models, and within each over its rules."""
    doubted = worst_first(checks).filter(pl.col("verdict") != "pass")
    alike = "who", "how", "slice_by", "slice", "metric", "param", "rule"  # under any binning
    doubted = doubted.unique(alike, keep="first", maintain_order=True)
    turn, is_open = pl.int_range(pl.len()), pl.col("verdict") != "fail"
    doubted = doubted.sort(
        is_open, turn.over("who", "metric", "rule", IS_WHOLE), ~IS_WHOLE, maintain_order=True
    )
    shown = doubted.sort(is_open, turn.over("who"), maintain_order=True).head(_MOST_SENTENCES)
    more = len(doubted) - len(shown)
    rest = f"{counted(more, 'more check')} did not pass."
    units = UnitCounts(view.metrics)
    return [*(sentence(check, units) for check in shown.to_dicts()), *[rest] * bool(more)]


def sentence(check: Row, units: UnitCounts) -> str:
    who, where, bound = check["who"], words.place(check), check["bound"]
    what = words.quantity(check) + words.after(check["how"])
    if check["value"] is None:
        side = "either it or the baseline" if check["rule"] == WORSE_BY else "it"
        return f"{who} cannot be judged {where}: {side} has no {what}."
    claim = f"{figure(check)}, and must be {words.demand(check['rule'], bound)}"
    if check["rule"] == WORSE_BY:
        allowed = f"where the rule allows {bound:g}"
        claim = f"worse than the baseline's by {figure(check, 4)}, {allowed}"
        if check["value"] <= 0:
            most = "" if check["ci_high"] is None else f"{max(0, check['ci_high']):.4f}"
            claim = "estimated to be no worse than the baseline's"
            claim += f". It may be worse by up to {most}, {allowed}" * bool(most)
    advice = f" It has {units.shortfall(check)}." if check["rows_needed"] else ""
    if check["metric"] == POOLED_ECE and check["verdict"] != "pass":
        advice += " A pooled check can pass, but never fails."
    advice += " The slice is too small to judge alone." * (check["verdict"] == "pooled")
    return f"{who} {_VERBS[check['verdict']]} {where}: its {what} is {claim}.{advice}"


def _briefly(check: Row) -> str:
    value = figure(check | {"ci_low": None})
    if check["rule"] == WORSE_BY:
        value = f"worse by {value}" if (check["value"] or 0) > 0 else "may be worse"
    return f"{words.quantity(check)}: {value} {words.place(check)}"
