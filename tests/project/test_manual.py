"""The manual's examples run, and its tables name what the code has."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import make_api_reference
from calsweep.calibrate.calibrators import CALIBRATORS
from calsweep.io.results import schema
from calsweep.stats.metrics import METRICS
from calsweep.studies import STUDIES
from helpers import choices
from simulations import margin_errors

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples(page, command):
    """As a reader would: the files of the first steps, and then one page from its top."""
    names = {}
    exec(examples(ROOT / "docs/start.md")[0][1], {})
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            Path(text.split()[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(text.split()[1]).write_text(text)
        for line in text.replace("\\\n", "").splitlines():
            if line.startswith("calsweep "):
                status, out, err = command(*shlex.split(line, comments=True)[1:])
                assert status == int(line.partition("# exit status ")[2] or 0), out + err


def test_the_api_reference_is_that_of_the_docstrings():
    assert make_api_reference.PAGE.read_text("utf-8") == make_api_reference.page(), "Run make docs."


@pytest.mark.slow
@pytest.mark.parametrize(("new_gap", "status", "word"), [(0, 0, "passed"), (0.15, 3, "failed")])
def test_the_ci_job(new_gap, status, word):
    files = {text.split()[1]: text for _, text in examples(ROOT / "docs/llm-ci.md")}
    Path("release.yaml").write_text(files["release.yaml"])
    change = margin_errors.Change(0, new_gap, 0)
    both = margin_errors.releases(np.random.default_rng(0), 14_000, change, slices=20)
    for release, name in ("old", "last"), ("new", "predictions"):
        own = both.filter(release=release).rename({"id": "question", "topic": "subject"})
        own.write_parquet(f"{name}.parquet")
    steps = yaml.safe_load(files["calibration.yml"])["jobs"]["gate"]["steps"]
    scripts = [step["run"] for step in steps if step.get("run", "").startswith("calsweep")]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    ends = [subprocess.run(["bash", "-ec", script], env=env).returncode for script in scripts]
    assert ends == [status, 0]
    assert f"The model {word} the gate" in Path("summary.md").read_text("utf-8")
    assert {file.name for file in Path("report").iterdir()} == {"gate.xml", "gate.html"}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("results.md", [column for table in schema.ALL_TABLES.values() for column in table]),
        ("metrics.md", METRICS),
        ("calibrators.md", CALIBRATORS),
        ("sweeps.md", choices("sweep")),
    ],
)
def test_nothing_is_left_out(page, names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_study_metric_is_defined():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    named = {
        name for study in STUDIES.values() for name, of in study.metrics.items() if of.is_gated
    }
    by_selector = r"(stated|calibrated|learned|uniform|best)(_exploring|_probing)?_(share|accuracy)"
    assert [n for n in named if f"`{n}`" not in text and not re.fullmatch(by_selector, n)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
