"""What every report says: the verdict in sentences and a table, and what went wrong."""

import collections
from typing import NamedTuple

import polars as pl

from calsweep.core.errors import counted, listing
from calsweep.core.messages import LONGEST_MESSAGE, clipped
from calsweep.io.results.frames import Results
from calsweep.io.results.layout import TextTable
from calsweep.io.results.schema import model_keys
from calsweep.report import baseline, figures, words
from calsweep.report.checks import UnitCounts, in_turns, not_passed, open_checks_table, sentence
from calsweep.report.findings import Opening
from calsweep.report.forecast_findings import ForecastOpening
from calsweep.report.leaderboard import VERDICTS, rank_models, worst_first
from calsweep.report.remedies import PROPER_SCORES
from calsweep.report.standings import leaderboard_table
from calsweep.report.summary import reference_table
from calsweep.report.view import IS_WHOLE, View, combined_names

_MOST_SENTENCES, _MOST_MESSAGES = 6, 30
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


class Verdict(NamedTuple):
    word: str  # one of VERDICTS, or "ungated"
    headline: str
    sentences: list[str]  # on the checks that did not pass
    findings: dict[str, str]  # a paragraph for each topic
    glossary: str
    tables: list[TextTable]  # the checks that did not pass, the models, and then the details
    subject: str = ""  # the model that the details are of


def verdict_of(results: Results, view: View) -> Verdict:
    """Judge the results. If some jobs did not finish, it says first that it is incomplete."""
    if not view.configs:
        return Verdict("fail", "No job has finished, so there is nothing to judge.", [], {}, "", [])
    teller = ForecastOpening if view.is_of_forecasts else Opening
    opening = teller(view) if len(view.metrics) else None
    if view.is_gated:
        word, headline, sentences, tables = _gated(results, view)
    else:
        word, headline = "ungated", opening.headline() if opening else "Nothing was measured."
        sentences = _failures(view.checks().filter(verdict="fail"), view)
        tables = [figures.models_table(view)]
    findings, subject = (opening.findings(word), opening.who) if opening else ({}, "")
    tables = [open_checks_table(view.checks()), *tables]
    tables += _details(results, view, subject) if opening else []
    glossary = words.WHAT_ECE_IS if view.metrics["metric"].is_in(words.ECES).any() else ""
    glossary = words.WHAT_ITS_ERRORS_ARE if view.is_of_forecasts else glossary
    if count := len(unfinished(results)):
        if word == "pass":
            word, headline = "inconclusive", "The gate is not passed until all do."
        headline = f"Incomplete, as {counted(count, 'job')} did not finish. {headline}"
        sentences = of_stale_results(results.jobs) + sentences
    return Verdict(
        word, headline, sentences, findings, glossary, [one for one in tables if one.rows], subject
    )


def _details(results: Results, view: View, subject: str) -> list[TextTable]:
    """Tabulate the baseline, the calibrators, and every figure that no other table has."""
    calibrators = figures.calibrators_table(view, subject)
    told = [
        view.headline,
        *(PROPER_SCORES if calibrators.rows and len(view.worst_first) == 1 else ()),
    ]
    tables = [baseline.table(view), calibrators, figures.metrics_table(view, told)]
    if view.checks().filter(~IS_WHOLE, metric=view.headline).is_empty():  # or those give them
        tables.append(figures.slices_table(view, subject))
    return [*tables, reference_table(results.comparisons)]


def unfinished(results: Results) -> pl.DataFrame:
    """Return the jobs that failed or are still being written, each with an `error`."""
    jobs = results.jobs.filter(pl.col("status") != "done")
    return jobs.with_columns(pl.col("error").fill_null("It is being written."))


def of_stale_results(jobs: pl.DataFrame) -> list[str]:
    """Return a sentence on the jobs that failed and kept their earlier results, if any did."""
    is_done = pl.col("status") == "done"
    stale = jobs.filter(~is_done & is_done.any().over("job"))["source"].to_list()
    text = f"The results of {listing(stale, 3)} are from an earlier run: the last one failed."
    return [text] if stale else []


def problems(results: Results) -> list[str]:
    errors = unfinished(results).select("source", "error").rows()
    return _some([text if text.startswith(job) else f"{job}: {text}" for job, text in errors])


def warnings(results: Results) -> list[str]:
    """Return each distinct warning, after its job's name or its number of jobs."""
    done = results.jobs.filter(status="done")
    sources = collections.defaultdict(list)
    for source, texts in done.select("source", "warnings").rows():
        for text in texts:
            sources[text].append(source)
    lines = []
    for text, jobs in sources.items():
        whose = counted(len(jobs), "job") if len(jobs) > 1 else jobs[0]
        lines.append(f"{whose}: {text}" if len(done) > 1 else text)
    return _some(lines)


def _some(messages: list[str]) -> list[str]:
    messages = [clipped(message, LONGEST_MESSAGE) for message in messages]
    more = len(messages) - _MOST_MESSAGES
    rest = f"There are {more:,} more of these."
    return [*messages[:_MOST_MESSAGES], rest] if more > 0 else messages


def _gated(results: Results, view: View) -> tuple[str, str, list[str], list[TextTable]]:
    """Return the gate's verdict, its headline, sentences on its checks, and the leaderboards."""
    board = rank_models(results)
    keys = model_keys(board.columns, "verdict")
    board = view.named(board.rename(dict(zip(keys, view.keys.values(), strict=True))))
    combined = combined_names(*view.configs.values())
    is_combined = pl.col("who").str.contains_any(combined) if combined else pl.lit(False)
    board = board.filter(~is_combined)
    verdicts = board["verdict"].drop_nulls().to_list()
    is_ruled = pl.col("metric") != "panel_size"
    checks = view.gates.filter("binding")
    binding = worst_first(checks)
    word = next(iter(binding["verdict"]), "inconclusive")
    passed, doubted, failed = map(verdicts.count, VERDICTS)
    headline = f"{passed:,} of {counted(len(verdicts), 'model')} passed the gate."
    if all("judges" in config["studies"] for config in view.configs.values()):
        judges = counted(len(verdicts), "judge")
        headline = f"{passed:,} of {judges} passed the gate, and get a vote."
        checks = view.judged(view.gates.filter(is_ruled))
    elif len(verdicts) == 1:
        headline = _OF_ONE[word]
    elif doubted or failed:
        headline += f" Failed: {failed:,}. Inconclusive: {doubted:,}."
    of_combined = next(iter(binding.filter(is_combined, is_ruled)["verdict"]), None)
    if of_combined and (of_combined != "pass" or not verdicts):
        outcome = f"{words.capitalised(combined[0])} {_OF_COMBINED[of_combined]}."
        headline = f"{outcome} Taken alone, {headline}" if len(verdicts) > 1 else outcome
    tables = [leaderboard_table(own, view) for own in board.partition_by("gate")]
    return word, headline, _failures(checks, view), tables


def _failures(checks: pl.DataFrame, view: View) -> list[str]:
    """Tell the checks that did not pass, round-robin over the models and each one's rules."""
    alike = "who", "how", "slice_by", "slice", "metric", "param", "rule"  # under any binning
    doubted = not_passed(checks).unique(alike, keep="first", maintain_order=True)
    shown, units = in_turns(doubted).head(_MOST_SENTENCES), UnitCounts(view.metrics)
    sentences = [sentence(check, units) for check in shown.to_dicts()]
    if more := len(doubted) - len(shown):
        sentences.append(f"{counted(more, 'more check')} did not pass, as the table below shows.")
    return sentences
