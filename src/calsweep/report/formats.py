"""The verdicts as text: Markdown for a pull request, JSON for a script, JUnit for a CI server."""

import collections
import html
import json
import math
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import polars as pl

from calsweep.core.errors import counted
from calsweep.core.messages import printable
from calsweep.gate.leaderboard import rank_models, severity
from calsweep.io.results.frames import Results
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.verdict import Table, problems, sentence, verdict_of, warnings
from calsweep.report.view import View
from calsweep.report.wording import UnitCounts, place_of, rule_of

_MOST_CHECKS = 30
# The last character of each match would begin emphasis, code, a cell, a link or a list.
_MARKUP = re.compile(
    r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|\]\(|:(?=//)|www\.|^[-+\[]|^\d+[.)](?!\S)", re.IGNORECASE
)
_WORD_JOINER = "&#8288;"  # GitHub finds mentions and issue numbers after it has undone escapes


def as_markdown(results: Results) -> str:
    view = View(results)
    verdict, checks = verdict_of(results, view), view.checks()
    findings = (f"{topic}{':' * topic[-1].isalpha()} {text}" for topic, text in verdict.findings)
    blocks = [f"## {_escaped(verdict.headline)}", _bullets([*verdict.sentences, *findings])]
    blocks.append(_escaped(verdict.glossary))
    blocks += map(_table, verdict.tables)
    if len(checks):
        worst = checks.sort(
            "binding", severity(), descending=True, nulls_last=True, maintain_order=True
        )
        rows = list(map(_cells, worst.head(_MOST_CHECKS).to_dicts()))
        rows += [[f"{len(checks) - len(rows):,} more"]] * (len(checks) > len(rows))
        caption = f"{counted(len(checks), 'check')}, the worst first."
        blocks.append(_table(Table(caption, ["Model", "Slice", "Rule", "Value", "Verdict"], rows)))
    for title, lines in ("Failed jobs", problems(results)), ("Warnings", warnings(results)):
        blocks += [f"### {title}", _bullets(lines)] * bool(lines)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _cells(check: Row) -> list[str]:
    rule = f"{words.quantity(check)}: {words.demand(check['rule'], check['bound'])}"
    rule += words.after(check["how"])
    return [check["who"], place_of(check), rule, words.figure(check, 4), check["verdict"]]


def _escaped(text: str) -> str:
    text = _MARKUP.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", printable(text).strip())
    return re.sub("([@#])", rf"\1{_WORD_JOINER}", html.escape(text, quote=False))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escaped(line)}" for line in lines)


def _table(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in (table.header, *table.rows))
    rule = "|---" * len(table.header) + "|"
    return "\n".join([_escaped(table.caption), "", header, rule, *rows]).lstrip()


def as_json(results: Results) -> str:
    view, units = View(results), UnitCounts(results.metrics)
    verdict = verdict_of(results, view)

    def nested(frame: pl.DataFrame, end: str) -> Iterator[Row]:
        """Key columns have users' names, so they are kept apart from the fixed ones."""
        keys = model_keys(frame.columns, end)
        for row in frame.iter_rows(named=True):
            values = [row.pop(key) for key in keys]
            yield row | {"keys": dict(zip(view.keys, values, strict=True))}

    checks = [
        check | {"units": units.of(flat), "units_needed": units.needed(flat)}
        for flat, check in zip(
            results.gates.iter_rows(named=True), nested(results.gates, "calibrator"), strict=True
        )
    ]
    document = {
        "verdict": verdict.word,
        "headline": verdict.headline,
        "checks": checks,
        "leaderboard": list(nested(rank_models(results), "verdict")) if view.is_gated else [],
        "jobs": results.jobs.select("job", "source", "status", "error", "warnings").to_dicts(),
    }
    return json.dumps(_strict(document), indent=1, allow_nan=False, default=str) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no infinite number, and null would hide an infinite NLL."""
    if isinstance(value, dict):
        return {key: _strict(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_junit(results: Results) -> str:
    """A suite for each model, and a case for each check."""
    view, root = View(results), ElementTree.Element("testsuites", name="calsweep")
    units = UnitCounts(view.metrics)
    suites: dict[str, ElementTree.Element] = {}
    seen: collections.Counter[tuple[str, str]] = collections.Counter()

    def add(suite: str, name: str, tag: str, kind: str, text: str) -> None:
        suite, name, text = map(printable, (suite, name, text))
        if suite not in suites:
            suites[suite] = ElementTree.SubElement(root, "testsuite", name=suite)
        seen[suite, name] += 1  # some servers keep only one case of a name
        name += f" ({seen[suite, name]})" * (seen[suite, name] > 1)
        case = ElementTree.SubElement(suites[suite], "testcase", classname=suite, name=name)
        attributes = {} if tag == "system-out" else {"message": text}
        attributes |= {"type": kind} if tag in ("failure", "error") else {}
        ElementTree.SubElement(case, tag, attributes).text = text

    for check in view.checks().iter_rows(named=True):
        is_doubted = check["binding"] and check["verdict"] in ("fail", "inconclusive")
        tag = "failure" if is_doubted else "system-out" if check["verdict"] == "pass" else "skipped"
        name = f"{place_of(check)}: {rule_of(check)}"
        add(check["who"], name, tag, check["verdict"], sentence(check, units))
    for job in results.jobs.filter(pl.col("status") != "done").iter_rows(named=True):
        add("jobs", job["source"], "error", job["status"], job["error"] or "It is being written.")
    if view.configs and not view.is_gated:
        add("jobs", "gate", "skipped", "", "No gate was set, so nothing passes or fails.")
    counted_tags = {
        "tests": "testcase",
        "failures": "failure",
        "errors": "error",
        "skipped": "skipped",
    }
    for element in root, *suites.values():
        for attribute, tag in counted_tags.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "us-ascii", xml_declaration=True)
    return xml.decode() + "\n"


FORMATS = {"markdown": as_markdown, "json": as_json, "junit": as_junit}
