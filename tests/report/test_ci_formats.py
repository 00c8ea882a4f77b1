import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import calsweep
from helpers import rule, stated

GATE = "gate.epsilon=0.05"
NAMES = [
    "<script>alert(1)</script> &amp;",
    "a|b \\| c",
    "**bold** _slanted_ ~~gone~~ `code`",
    "[link](x) ![picture](y)",
    "- item",
    "1. item",
    "# title",
    "> quote",
    "@team #12",
    '"]]>',
    "模型",
]


@pytest.fixture
def report(command):
    def report(form, *more):
        status, out, err = command("report", "out", "--format", form, *more)
        assert status == 0, err
        return out

    return report


@pytest.fixture
def three(write):
    for name, rows, gap in ("good", 5000, 0), ("bad", 5000, 0.3), ("few", 60, 0):
        write(f"models/{name}.parquet", **stated(rows, gap=gap), unit=np.arange(rows) // 2)
    calsweep.run("models/{verdict_}.parquet", "out", [GATE, "data={id:unit,due:own}"])


def named(write, names):
    """Each is a model's name and a slice's."""
    column = [name for name in names for _ in range(300)]
    path = write(**stated(len(column), 0.9, gap=0.4), model=column, topic=column)
    calsweep.run(path, "out", [GATE, "data.by=model", "slices=topic"])


def rendered(markdown):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    return ElementTree.fromstring(f"<body>{page}</body>".replace("\u2060", ""))


def test_markdown_has_the_verdict_first(three, report):
    page = rendered(report("markdown"))
    assert (page[0].tag, page[0].text[:26]) == ("h2", "1 of 3 models passed the g")
    assert page.find("ul/li").text.startswith("bad fails overall")
    checks, models = (table.findall("tbody/tr") for table in page.findall("table")[:2])
    assert [row[-1].text for row in checks] == ["fail", "inconclusive"]
    assert [row[1].text for row in models] == ["good", "few", "bad"]


def test_users_text_stays_text_in_markdown(write, report):
    named(write, NAMES)
    text = report("markdown")
    page = rendered(text)
    plain = {"body", "h2", "h3", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in page.iter()} <= plain
    assert not page.findall(".//li/*")
    assert {cell.text for cell in page.iter("td")} >= set(NAMES)
    assert ("@team" in text, "#12" in text) == (False, False)


def test_json_has_every_check_and_the_leaderboard(three, report):
    document = json.loads(report("json"))
    assert (document["verdict"], len(document["checks"])) == ("fail", 9)
    binding = {check["keys"]["verdict_"]: check for check in document["checks"] if check["binding"]}
    assert [binding[name]["verdict"] for name in ("good", "bad")] == ["pass", "fail"]
    assert binding["few"]["units"] == 30 < binding["few"]["units_needed"]
    assert document["leaderboard"][0]["keys"] == {"verdict_": "good"}
    assert {job["status"] for job in document["jobs"]} == {"done"}


def test_json_is_strict_and_keeps_an_infinite_figure(write, report):
    calsweep.run(
        write(confidence=[1.0] * 99, correct=np.arange(99) > 0), "out", [rule("metric:nll,max:1")]
    )
    document = json.loads(report("json"), parse_constant=pytest.fail)
    assert float(document["checks"][0]["value"]) == np.inf


def test_junit_fails_whatever_does_not_pass(three, report):
    root = ElementTree.fromstring(report("junit"))
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["3", "2", "0"]
    kinds = {suite.get("name"): [f.get("type") for f in suite.iter("failure")] for suite in root}
    assert kinds == {"good": [], "bad": ["fail"], "few": ["inconclusive"]}


def test_users_text_stays_text_in_json_and_junit(write, report):
    names = [*NAMES, "line\nbreak\x1b[2J\x00\ufffe"]
    named(write, names)
    assert {check["keys"]["model"] for check in json.loads(report("json"))["checks"]} == set(names)
    suites = [suite.get("name") for suite in ElementTree.fromstring(report("junit"))]
    assert (set(suites) > set(NAMES), len(suites)) == (True, len(names))
    assert len(rendered(report("markdown")).findall("table/tbody")[1]) == len(names)


def test_a_job_that_failed_is_never_a_pass(write, command, report):
    write("models/good.parquet", **stated(5000))
    write("models/broken.parquet", other=[1])
    assert command("run", "models/{model}.parquet", GATE, "-o", "out")[0] == 2
    assert json.loads(report("json"))["verdict"] == "inconclusive"
    assert ElementTree.fromstring(report("junit")).get("errors") == "1"
    assert rendered(report("markdown"))[0].text.startswith("Incomplete")


def test_no_gate_is_said_to_be_none(preds, report):
    calsweep.run(preds, "out")
    assert json.loads(report("json"))["verdict"] == "ungated"
    root = ElementTree.fromstring(report("junit"))
    assert (root.get("skipped"), root[0].get("skipped")) == (None, "1")
    assert rendered(report("markdown"))[0].text.startswith("The model is overconfident by")


def test_a_file_has_what_is_printed(three, report, command):
    report("markdown", "-o", "ci/gate.md")
    assert Path("ci/gate.md").read_text("utf-8").startswith(report("markdown"))
    status, _, err = command("report", "out", "--format", "json", "-o", "models/good.parquet")
    assert (status, "another name" in err) == (2, True)
