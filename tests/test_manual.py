"""The manual's examples run, and its tables name what the code has."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import calsweep
from calsweep.config.compose import choices
from calsweep.fit.curves import CURVES
from calsweep.metrics import METRICS
from calsweep.results import schema
from calsweep.studies import STUDIES
from helpers import overconfident

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples(page, write, command):
    logits, label = overconfident(300)
    keys = {
        "subject": ["law", "art", "art"] * 100,
        "question": np.arange(300) // 2,
        "split": ["val", "test"] * 150,
    }
    calsweep.run(write(logits=logits, label=label, **keys), "results")
    for name in "ckpt/step_1", "ckpt/step_2", "runs/a/val", "runs/a/test_fog":
        write(f"{name}.parquet", logits=logits, label=label)
    for name in "new", "models/resnet", "models/vit":
        write(f"{name}.parquet", logits=logits, label=label)
    write(
        "answers.parquet",
        logits=logits,
        label=label[::2].repeat(2),
        model=["small", "large"] * 150,
        question=keys["question"],
    )
    for language, text in examples(page):
        if language == "python":
            exec(text, {})
        elif language == "yaml":
            Path(text.split()[1]).write_text(text)
        for line in text.splitlines():
            if line.startswith("calsweep "):
                status, _, err = command(*shlex.split(line, comments=True)[1:])
                assert status == int(line.partition("# exit status ")[2] or 0), err


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("results.md", [column for table in schema.ALL_TABLES.values() for column in table]),
        ("metrics.md", METRICS),
        ("calibrators.md", ["temperature", "vector", *CURVES]),
        ("sweeps.md", choices("sweep")),
    ],
)
def test_nothing_is_left_out(page, names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_study_metric_is_defined():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    named = {name for study in STUDIES.values() for name in study.metrics}
    by_selector = r"(stated|calibrated|learned|uniform|best)(_exploring|_probing)?_(share|accuracy)"
    assert [n for n in named if f"`{n}`" not in text and not re.fullmatch(by_selector, n)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
