"""The verdicts as text: Markdown for a pull request, JSON for a script, JUnit for a CI server."""

import collections
import html
import json
import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

import polars as pl

from calsweep.core.messages import printable
from calsweep.io.results.frames import Results
from calsweep.io.results.layout import TextTable
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import Row
from calsweep.report.checks import UnitCounts, place_of, rule_of, sentence
from calsweep.report.figures import errors_table
from calsweep.report.leaderboard import rank_models
from calsweep.report.verdict import problems, unfinished, verdict_of, warnings
from calsweep.report.view import View

_MOST_ERRORS = 5
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
# The last character of each match would begin emphasis, code, a cell, a link or a list.
_MARKUP = re.compile(
    r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|\]\(|:(?=//)|www\.|^[-+\[]|^\d+[.)](?!\S)", re.IGNORECASE
)
_WORD_JOINER = "&#8288;"  # GitHub finds mentions and issue numbers after it has undone escapes


def as_markdown(results: Results) -> str:
    view = View(results)
    verdict = verdict_of(results, view)
    points = list(verdict.sentences)
    for topic, text in verdict.findings.items():
        points.append(f"{topic} {text}" if topic.endswith("?") else f"{topic}: {text}")
    blocks = [f"## {_escaped(verdict.headline)}", _bullets(points), _escaped(verdict.glossary)]
    errors = errors_table(view, verdict.subject, _MOST_ERRORS)
    blocks += (_table(table) for table in (*verdict.tables, errors) if table.rows)
    for title, lines in ("Failed jobs", problems(results)), ("Warnings", warnings(results)):
        if lines:
            blocks += [f"### {title}", _bullets(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    text = _MARKUP.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", printable(text).strip())
    return re.sub("([@#])", rf"\1{_WORD_JOINER}", html.escape(text, quote=False))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escaped(line)}" for line in lines)


def _table(table: TextTable) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(_escaped(str(cell)) for cell in cells)} |"

    header, rule = line(table.header), "|---" * len(table.header) + "|"
    rows = (line([table.more(row)] if isinstance(row, int) else row) for row in table.rows)
    return "\n".join([_escaped(table.caption), "", header, rule, *rows]).lstrip()


def as_json(results: Results) -> str:
    view, units = View(results), UnitCounts(results.metrics)
    verdict = verdict_of(results, view)

    def nested(frame: pl.DataFrame, end: str) -> Iterator[Row]:
        """Yield the rows with their key columns under `keys`, as those have users' names."""
        keys = model_keys(frame.columns, end)
        for row in frame.iter_rows(named=True):
            values = [row.pop(key) for key in keys]
            yield row | {"keys": dict(zip(view.keys, values, strict=True))}

    checks = list(nested(results.gates, "calibrator"))
    for check, flat in zip(checks, results.gates.iter_rows(named=True), strict=True):
        check.update(units=units.of(flat), units_needed=units.needed(flat))
    document = {
        "verdict": verdict.word,
        "headline": verdict.headline,
        "checks": checks,
        "leaderboard": list(nested(rank_models(results), "verdict")) if view.is_gated else [],
        "jobs": results.jobs.select("job", "source", "status", "error", "warnings").to_dicts(),
    }
    # JSON has no infinite number, and null would hide an infinite NLL, so it becomes a string.
    strict = json.loads(json.dumps(document, default=str), parse_constant=str)
    return json.dumps(strict, indent=1) + "\n"


def as_junit(results: Results) -> str:
    """Write a suite for each model, and a case for each check."""
    view, root = View(results), ElementTree.Element("testsuites", name="calsweep")
    units = UnitCounts(view.metrics)
    suites: dict[str, ElementTree.Element] = {}
    seen: collections.Counter[tuple[str, str]] = collections.Counter()

    def add(suite: str, name: str, tag: str, kind: str, text: str) -> None:
        suite, name, text = map(printable, (suite, name, text))
        if suite not in suites:
            suites[suite] = ElementTree.SubElement(root, "testsuite", name=suite)
        seen[suite, name] += 1  # some servers keep only one case of a name
        if seen[suite, name] > 1:
            name += f" ({seen[suite, name]})"
        case = ElementTree.SubElement(suites[suite], "testcase", classname=suite, name=name)
        attributes = {} if tag == "system-out" else {"message": text}
        attributes |= {"type": kind} if tag in ("failure", "error") else {}
        ElementTree.SubElement(case, tag, attributes).text = text

    for check in view.checks().iter_rows(named=True):
        is_doubted = check["binding"] and check["verdict"] in ("fail", "inconclusive")
        tag = "failure" if is_doubted else "system-out" if check["verdict"] == "pass" else "skipped"
        name = f"{place_of(check)}: {rule_of(check)}"
        add(check["who"], name, tag, check["verdict"], sentence(check, units))
    for job in unfinished(results).iter_rows(named=True):
        add("jobs", job["source"], "error", job["status"], job["error"])
    if view.configs and not view.is_gated:
        add("jobs", "gate", "skipped", "", "No gate was set, so nothing passes or fails.")
    for element in root, *suites.values():
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # the schema of Jenkins' xUnit allows it only on a suite
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "us-ascii", xml_declaration=True)
    return xml.decode() + "\n"


FORMATS = {"markdown": as_markdown, "json": as_json, "junit": as_junit}
