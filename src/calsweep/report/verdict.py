"""What every report says: the verdict in sentences and a table, and what went wrong."""

import collections
import math
from typing import NamedTuple

import polars as pl

from calsweep.errors import counted, listing
from calsweep.gate.leaderboard import VERDICTS, rank_models, severity, worst_first
from calsweep.gate.rules import POOLED_ECE, WORSE_BY
from calsweep.gate.wording import RANGE_OF_RANKS, Units, rank_of, remarks_on
from calsweep.report.picture import spelled, unfixed
from calsweep.report.view import AS_IT_IS, PANEL, View, is_score
from calsweep.results.frames import Results
from calsweep.results.schema import WHOLE
from calsweep.results.text import Row, key_text

_MOST_SENTENCES, _MOST_BEST, _MOST_WORST, _MOST_CALIBRATORS = 6, 10, 15, 3
_MOST_MESSAGES = 30
_OF_ONE = {
    "pass": "The model passed the gate.",
    "inconclusive": "The gate is inconclusive: the model has not passed.",
    "fail": "The model failed the gate.",
}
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
    sentences: list[str]
    tables: list[Table]


def verdict_of(results: Results, view: View) -> Verdict:
    """With jobs that did not finish, it says first that it is incomplete."""
    if not view.configs:
        return Verdict("fail", "No job has finished, so there is nothing to judge.", [], [])
    word, headline, sentences, tables = _gated(results, view) if view.is_gated else _ungated(view)
    if len(unfinished := results.jobs.filter(pl.col("status") != "done")):
        word = "inconclusive" if word == "pass" else word
        headline = f"Incomplete, as {counted(len(unfinished), 'job')} did not finish. {headline}"
        if stale := [
            source for job, source in unfinished["job", "source"].rows() if job in view.configs
        ]:
            sentences.insert(
                0,
                f"The figures of {listing(stale, 3)} are from an earlier run: the last one failed.",
            )
    return Verdict(word, headline, sentences, tables)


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
    return messages[:_MOST_MESSAGES] + [f"The table jobs has {more:,} more."] * (more > 0)


def _gated(results: Results, view: View) -> Verdict:
    board = rank_models(results)
    keys = board.columns[board.columns.index("source") + 1 : board.columns.index("verdict")]
    board = view.named(board.rename(dict(zip(keys, view.keys.values(), strict=True))))
    if any({"judges", "routing"} & set(config["studies"]) for config in view.configs.values()):
        board = board.filter(~pl.col("who").str.contains(PANEL, literal=True))
    verdicts = board["verdict"].drop_nulls().to_list()
    binding = worst_first(view.gates.filter("binding"))["verdict"]
    word, checks = binding[0] if len(binding) else "inconclusive", view.gates.filter("binding")
    passed, doubted, failed = map(verdicts.count, VERDICTS)
    headline = f"{passed:,} of {counted(len(verdicts), 'model')} passed the gate."
    if all("judges" in config["studies"] for config in view.configs.values()):
        headline = (
            f"{passed:,} of {counted(len(verdicts), 'judge')} passed the gate, and get a vote."
        )
        checks = view.judged(view.gates.filter(pl.col("metric") != "panel_size"))
    elif len(verdicts) == 1:
        headline = _OF_ONE[word]
    elif doubted or failed:
        headline += f" Failed: {failed:,}. Inconclusive: {doubted:,}."
    tables = [_leaderboard(of_gate) for _, of_gate in board.group_by("gate", maintain_order=True)]
    return Verdict(word, headline, _failures(checks, view), tables)


def _ungated(view: View) -> Verdict:
    """Of many calibrators, it shows the first and the best."""
    rows, name = unfixed(view.of(view.headline)), spelled(view.headline)
    means = rows.group_by("how", maintain_order=True).agg(pl.mean("value"))
    by_merit = means[1:].sort("value", descending=is_score(view.headline), nulls_last=True)
    hows = [*means["how"][:1], *by_merit["how"]][:_MOST_CALIBRATORS]
    figures = {(row["who"], row["how"]): figure(row) for row in rows.iter_rows(named=True)}
    beside = view.judged(view.of("accuracy", "weighted_accuracy"))
    accuracy = {row["who"]: [figure(row)] for row in beside.to_dicts() if name != "accuracy"}
    lines = [
        [who, *accuracy.get(who, [""] * bool(accuracy)), *(figures.get((who, h), "") for h in hows)]
        for who in rows["who"].unique(maintain_order=True)
    ]
    header, name = ["Model", *["Accuracy"] * bool(accuracy)], name[:1].upper() + name[1:]
    header += [name if how == AS_IT_IS else f"{name} after {how}" for how in hows]
    caption = "The worst first." + " Of the calibrators, these did best." * (len(means) > len(hows))
    rule = "gate.epsilon=0.05" if len(view.bins) else "'gate.rules=[{metric:accuracy,min:0.8}]'"
    advice = f"For a verdict, run again with a bound, such as {rule}."
    sentences = [*_failures(view.gates.filter(verdict="fail"), view), advice]
    table = Table(caption, header, _cut(lines, _MOST_WORST, 5))
    return Verdict("ungated", "No gate was set, so nothing passes or fails.", sentences, [table])


def _leaderboard(board: pl.DataFrame) -> Table:
    gate, epsilon = board["gate"][0], board["epsilon"][0]
    caption = "Run without a gate, so not ranked."
    if gate is not None:
        caption = ("" if epsilon is None else f"ε = {epsilon:g}. ") + f"The gate is {gate}."
    caption += f" {RANGE_OF_RANKS}" * (board["best_rank"] < board["worst_rank"]).any()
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
            row["worst"] or "",
            remarks_on(row),
        ]
        for row in board.sort(severity(), "rank", "ece", maintain_order=True).iter_rows(named=True)
    ]
    header = ["Rank", "Model", "Verdict", "Accuracy", "Rows", "Majority class", "ECE"]
    header += ["Worst figure", "Remarks"]
    used = [place for place in range(len(header)) if any(line[place] for line in lines)]
    lines = [[line[place] for place in used] for line in lines]
    return Table(caption, [header[place] for place in used], _cut(lines, _MOST_BEST, _MOST_WORST))


def _cut(lines: list[list[str]], first: int, last: int) -> list[list[str]]:
    if (between := len(lines) - first - last) < 2:
        return lines
    return [*lines[:first], [f"{between:,} more"], *lines[-last:]]


def _failures(checks: pl.DataFrame, view: View) -> list[str]:
    """Each model's worst comes before any model's second worst."""
    doubted = worst_first(checks).filter(pl.col("verdict") != "pass")
    alike = "who", "how", "slice_by", "slice", "metric", "param", "rule"  # under any binning
    doubted = doubted.unique(alike, keep="first", maintain_order=True)
    order = pl.col("verdict") != "fail", pl.int_range(pl.len()).over("who")
    shown = doubted.sort(order, maintain_order=True).head(_MOST_SENTENCES)
    more = len(doubted) - len(shown)
    rest = f"The table gates has {counted(more, 'more check')} that did not pass."
    units = Units(view.metrics)
    return [*(sentence(check, units) for check in shown.to_dicts()), *[rest] * bool(more)]


def sentence(check: Row, units: Units) -> str:
    who, by, metric, bound = (check[name] for name in ("who", "slice_by", "metric", "bound"))
    where = "as a whole" if by == WHOLE else f"where {by} is {key_text(check['slice'])}"
    if metric == "discovered_gap":
        where, metric = f"in a slice that the search found, {check['slice']}", "gap"
    if metric == POOLED_ECE:
        where, metric = f"on the mean of its slices by {by}", "ece"
    what = "absolute " * bool(check["absolute"]) + spelled(metric)
    what += "" if check["param"] is None else f" at {check['param']:g}"
    what += "" if check["how"] == AS_IT_IS else f" after {check['how']}"
    if check["value"] is None:
        lacks = f"{what} to compare with the baseline's" if check["rule"] == WORSE_BY else what
        return f"{who} cannot be judged {where}: it has no {lacks}."
    claim = f"{figure(check)}, and must be at {'least' if check['rule'] == 'min' else 'most'}"
    if check["rule"] == WORSE_BY:
        claim = f"worse than the baseline's by {figure(check, 4)}, where the rule allows"
    advice = f" It has {units.shortfall(check)}." if check["rows_needed"] else ""
    return f"{who} {_VERBS[check['verdict']]} {where}: its {what} is {claim} {bound:g}.{advice}"


def figure(row: Row, digits: int = 3) -> str:
    if row["value"] is None:
        return "undefined"
    value, low, high = (f"{row[name] or 0:.{digits}f}" for name in ("value", "ci_low", "ci_high"))
    value = value if math.isfinite(row["value"]) else "infinite"
    return value if row["ci_low"] is None else f"{value} [{low}, {high}]"
