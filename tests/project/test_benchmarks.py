"""Every script in bench/ has aims, and can fail. None is run at its full size."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from common.report import MISSED, Aims
from simulations import rows_needed

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    f"{folder}.{path.stem}": path
    for folder in ("speed", "simulations")
    for path in sorted(ROOT.glob(f"bench/{folder}/[a-z]*.py"))
}


def output_of(*arguments, statuses=(0,)):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": ROOT / "bench", "env": environment, "timeout": 500}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode in statuses, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_has_aims_and_exits_with_their_status(name):
    text = SCRIPTS[name].read_text("utf-8")
    assert re.search(r"\baims\.at_(least|most)\(", text)
    main = text[text.index("\ndef main(") :]
    assert re.findall(r"^ {4}return (.*)", main, re.MULTILINE) == ["aims.status"]
    assert main.endswith("    sys.exit(main())\n")


def test_the_manual_names_every_script_and_no_other():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    named = re.findall(r"(?:-m |bench/)(speed|simulations)[./](\w+)", text)
    assert {f"{folder}.{name}" for folder, name in named} == set(SCRIPTS)


@pytest.mark.parametrize(
    ("value", "status"), [(1, 0), (2, 0), (0.9, MISSED), (2.1, MISSED), (math.nan, MISSED)]
)
def test_one_missed_aim_sets_the_status(value, status, capsys):
    aims = Aims()
    aims.at_least("a figure", value, 1)
    aims.at_most("a figure", value, 2)
    aims.at_most("another", 0, 0)
    assert aims.status == status
    assert ("MISSED" in capsys.readouterr().out) == bool(status)


def test_the_aims_for_rows_are_the_manuals():
    section = (ROOT / "docs/gate.md").read_text("utf-8").split("## How many rows")[1]
    section = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section.split("\n## ")[0])
    table = re.findall(r"^\| (.*) \| ([\d,]+)", section, re.MULTILINE)
    advised = {kind: int(rows.replace(",", "")) for kind, rows in table}
    assert advised == {name: kind.advised_rows for name, kind in rows_needed.KINDS.items()}


@pytest.mark.parametrize(("rows", "status"), [(200, 0), (300, MISSED), (math.inf, MISSED)])
def test_a_verdict_that_needs_more_rows_than_advised_is_a_miss(rows, status, monkeypatch):
    found = pl.DataFrame({"verdict": list(rows_needed.KINDS), "rows": float(rows)})
    monkeypatch.setattr(rows_needed, "over", lambda *_, **__: found)
    monkeypatch.setattr(sys, "argv", ["rows_needed"])
    assert rows_needed.main() == status


@pytest.mark.slow
def test_every_script_can_be_imported():
    output_of("-c", f"import {', '.join(SCRIPTS)}")


@pytest.mark.slow
def test_a_language_models_likeliest_tokens():
    printed = output_of("-m", "simulations.top_tokens", "--pages=1")
    assert re.findall(r"^(\w+) +(?:accuracy|ece), off", printed, re.MULTILINE) == ["met"] * 2


@pytest.mark.slow
def test_sketches_of_a_language_models_logits():
    printed = output_of("-m", "speed.sketches", "--pages=1", statuses=(0, MISSED))
    assert re.findall(r"^(\w+) +distilgpt2", printed, re.MULTILINE) == ["met"] * 3
