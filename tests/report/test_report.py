import base64
import html
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import calsweep
import make_picture
from calsweep.io.results import schema
from calsweep.report import marks, of_forecasts
from calsweep.report.plot import PICTURES
from helpers import evaluate, overconfident, row, stated

FAST = "bootstrap={resamples:200,buckets:64}"
NAMES = ["<script>alert(1)</script>", r"$\oops$", "_[red]\x1b[2J", "模型", "{{ 7*7 }}", None]


@pytest.fixture
def page(command):
    def page(folder="out"):
        status, out, err = command("report", folder)
        assert (status, f"{folder}/report.html" in out) == (0, True), err
        return Path(folder, "report.html").read_text("utf-8")

    return page


def shown(text):
    """The pictures by their names, each as the words in it."""
    found = re.findall(r'<figure class="(\w+)">.*?base64,([^"]+)"', text, re.S)
    drawn = [(name, ElementTree.fromstring(base64.b64decode(svg))) for name, svg in found]
    return {name: "|".join(svg.itertext()) for name, svg in drawn}


def axis():
    return Figure().add_subplot()


def log(rows=1200):
    at, rng = np.arange(rows), np.random.default_rng(0)
    return stated(rows, gap=0.1) | {
        "task": at // 12,
        "agent": np.array(["a", "b"])[at % 2],
        "turn": at // 2 % 3,
        "condition": np.array(["fog", "baseline"])[at // 6 % 2],
        "actions": [["look", "answer"][: 1 + each % 2] for each in at // 4],
        "cost": rng.random(rows),
        "severity": rng.choice([0, 0.5], rows),
        "family": np.array(["barnum", "other"])[at // 12 % 2],
        "evidence": np.array(["strong", "thin"])[at // 2 % 2],
        **dict(zip(("rating", "warranted"), rng.integers(1, 6, (2, rows)), strict=True)),
    }


def test_every_picture_appears_when_its_study_ran(write, page):
    path, seen = write(**log()), {}
    runs = [
        "studies=[tail,drift,robustness,repeats,severity,abstention] "
        "compare.baseline=a data.by=agent data.resources=cost",
        "studies=[routing,verification] binning.bins=[5,15]",
        "studies=evidence temperatures=[1,2]",
        "studies=judges gate.epsilon=0.5 data.prediction=rating data.label=task",
    ]
    for number, settings in enumerate(runs):
        calsweep.run(path, f"out{number}", [FAST, "data.id=task", *settings.split()])
        seen |= shown(page(f"out{number}"))
    logits, label = overconfident(1200)
    path = write("vectors.parquet", logits=logits, label=label, family=log()["family"])
    calsweep.run(path, "last", [FAST, "studies=[discover,conformal]", "discover.columns=family"])
    seen |= shown(page("last"))
    assert PICTURES.keys() - seen.keys() == {"spread", "periods", *of_forecasts.PICTURES}
    assert "fog" in seen["shift"]
    assert "barnum" in seen["evidence"]


def test_the_verdict_comes_first_and_names_what_failed(write, page):
    write("good.parquet", **stated(5000), topic=["art", "law"] * 2500)
    write("bold.parquet", **stated(5000, gap=np.tile([0, 0.3], 2500)), topic=["art", "law"] * 2500)
    Path("torn.parquet").write_text("PAR1")
    with pytest.raises(calsweep.InputError):
        calsweep.run("{model}.parquet", "out", [FAST, "gate.epsilon=0.08", "slices=topic"])
    text = page()
    first = text[: text.index("<figure")]
    for words in "1 of 2 models passed", "bold fails where topic is law: its ECE is 0.":
        assert words in first
    assert "ECE at most 0.08. Rules apply overall, and in each slice by topic" in first
    assert "1 job did not finish" in first
    assert "torn.parquet: cannot be read as Parquet" in text
    assert "ε = 0.08" in shown(text)["intervals"]
    assert not re.search(r'(src|href)="(?!data:|#)', text)


def test_the_worst_check_may_wrap(write, page):
    calsweep.run(
        write(**stated(500, gap=0.3)), "out", [FAST, "gate.rules=[{metric:brier,max:0.01}]"]
    )
    text = page()
    assert "<th>Worst check</th>" in text
    assert re.search(r'<td class="words">Brier score: [\d.]+ overall</td>', text)


def test_names_stay_text(write, page, command):
    columns = stated(600) | {"model": NAMES * 100, "$who": np.repeat(NAMES, 100).tolist()}
    words = (
        write(**columns),
        "-o",
        "out",
        FAST,
        "data.by=model",
        "slices='$who'",
        "gate.epsilon=0.01",
    )
    said = "".join([*command("run", *words)[1:], *command("leaderboard", "out")[1:]])
    text = page()
    for name in filter(None, NAMES):
        written = name.replace("\x1b", r"\x1b")
        assert written in said
        assert written in html.unescape(text)
        assert written in shown(text)["intervals"]
    assert "<script" not in text
    assert "\x1b" not in text + said


def test_many_models_show_the_worst_and_sum_up_the_rest(write, page):
    step = np.arange(40).repeat(100)
    correct = np.tile(np.arange(100), 40) < 90 - step
    path = write(confidence=[0.85, 0.95] * 2000, correct=correct, step=step)
    calsweep.run(path, "out", [FAST, "data.by=step", "calibrators=none"])
    text = page()
    diagrams = list(map(int, re.findall(r"<h3>Reliability: step=(\d+)", text)))
    assert (diagrams[:6], len(diagrams)) == (list(range(39, 33, -1)), 12)
    assert max(diagrams[6:]) < 12
    assert text.count("lies on the diagonal") == 1
    assert f"the worst {marks.MOST_ROWS} of 40" in shown(text)["intervals"]
    assert {"spread", "sweep"} <= shown(text).keys()


def test_long_names_stay_apart_and_the_worst_score_comes_first():
    names = [f"{'a' * 40}-{size}-{'z' * 40}" for size in ("8B", "70B")]
    columns = {"confidence": [0.9, 0.6] * 4, "correct": [1, 0] * 2 + [0, 1] * 2}
    results = evaluate(
        "sweep=quick", "metrics=auroc", "data.by=m", m=np.repeat(names, 4), **columns
    )
    first, second = calsweep.plot(results, "intervals", axis()).get_yticklabels()
    assert ("70B" in first.get_text(), "8B" in second.get_text()) == (True, True)


@pytest.mark.parametrize("key", ["rank", "epsilon", "temperature", "who"])
def test_a_key_may_have_any_name(key, write, page):
    path = write(**stated(200), **{key: [0, 1] * 100})
    calsweep.run(path, "out", [FAST, f"data.by={key}", "gate.epsilon=0.9"])
    text = page()
    assert "2 of 2 models passed" in text
    assert key in shown(text)["sweep"]


@pytest.mark.parametrize("key", ["*", "^x.*$"])
def test_a_key_is_no_pattern(key, write, command):
    path = write(**stated(200), **{key: ["a", "b"] * 100})
    status, out, _ = command("run", path, f"data.by='{key}'", "gate.epsilon=0.9", "-o", "out")
    assert (status, f"key_{key}" in out) == (0, True)
    assert command("report", "out", "--format", "json")[0] == 0


def test_a_bound_is_drawn_only_where_it_holds():
    rules = "gate.rules=[{metric:ece,max:0.01,slices:'agent=a'},{metric:ece,max:0.5,slices:all}]"
    results = evaluate(FAST, "slices=agent", rules, **log())
    whole, sliced = (calsweep.plot(results, name, axis()) for name in ("intervals", "slices"))
    assert whole.get_legend_handles_labels()[1][-1:] == ["ε = 0.5"]
    assert [mark[0, 0] for mark in sliced.collections[-1].get_segments()] == [0.01]


def test_results_that_a_later_failure_has_overtaken_are_no_pass(preds, page, command):
    calsweep.run(preds, "out", [FAST, "gate.epsilon=0.9"])
    Path(preds).write_text("PAR1")
    with pytest.raises(calsweep.InputError):
        calsweep.run(preds, "out", [FAST, "gate.epsilon=0.9"])
    text = page()
    assert "<h2>Incomplete, as 1 job did not finish. The gate is not passed" in text
    assert "from an earlier run" in text
    assert "from an earlier run" in command("leaderboard", "out")[2]


def test_a_sweep_that_is_still_running(sources, page):
    results = calsweep.run(sources(3), "out", ["sweep=quick"])
    Path("out/jobs", f"{results.jobs['job'][0]}.parquet").unlink()  # it is written last
    assert "2 finished jobs" in page()


def test_folders_that_are_refused(preds, command):
    Path("empty").mkdir()
    calsweep.run(preds, "newer", ["sweep=quick"])
    (part,) = Path("newer/jobs").iterdir()
    pq.write_table(pq.read_table(part).replace_schema_metadata({schema.VERSION_KEY: "99"}), part)
    for folder, words in ("absent", "no results"), ("empty", "no results"), ("newer", "Upgrade"):
        status, _, err = command("report", folder)
        assert (status, words in err, Path(folder, "report.html").exists()) == (2, True, False)


def test_the_marks_are_the_figures():
    results = evaluate(FAST, "binning.bins=[4,15]", "slices=agent", **log())
    ax = calsweep.plot(results, "reliability", axis(), calibrator="none", bins=4, slice="a")
    bins = results.bins.filter(pl.col("n") > 0, calibrator="none", bins=4, slice="a")
    (line,) = (each for each in ax.lines if each.get_label() == "uncalibrated")
    assert line.get_xydata().tolist() == bins["confidence", "accuracy"].to_numpy().tolist()
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(1)

    ax = calsweep.plot(results, "slices", axis(), metric="brier", calibrator="temperature")
    figures = [row(results, "brier", slice=name, calibrator="temperature") for name in "ab"]
    figures.sort(key=lambda each: -each["value"])
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [
        f"agent={f['slice']}" for f in figures
    ]
    ends = [segment[:, 0].tolist() for segment in ax.collections[0].get_segments()]
    assert ends == [[each["ci_low"], each["ci_high"]] for each in figures]


@pytest.mark.parametrize(
    ("picture", "options", "words"),
    [
        ("reliabilty", {}, "Did you mean 'reliability'"),
        ("drift", {}, "nothing for the plot"),
        ("intervals", {"metric": "auroc"}, "have no 'auroc'"),
        ("intervals", {"modle": "a"}, "no column 'modle'"),
        ("intervals", {"calibrator": 3}, "No results have"),
        ("sweep", {"against": "step"}, "swept over"),
    ],
)
def test_a_picture_that_cannot_be_drawn(picture, options, words):
    with pytest.raises(calsweep.InputError, match=words):
        calsweep.plot(evaluate("sweep=quick", **stated(50)), picture, axis(), **options)


@pytest.mark.parametrize(
    "settings", [["sweep=quick"], ["metrics=nll"], ["calibrators=[]", "temperatures=2"]]
)
def test_sparse_results_still_give_a_page(settings, write, page):
    calsweep.run(write(confidence=[1.0, 0.0, 0.5], correct=[0, 1, 1]), "out", settings)
    assert "reliability" in shown(page())


def test_the_readmes_picture():
    make_picture.main("picture.png")
    assert (
        imread("picture.png").shape
        == imread(Path(__file__).parents[2] / "docs/reliability.png").shape
    )


@pytest.mark.skipif(
    not shutil.which("chromium") and not os.environ.get("CALSWEEP_REQUIRE_CHROMIUM"),
    reason="needs chromium",
)
@pytest.mark.parametrize("width", [360, 1200])
def test_the_demos_page_in_chromium(width, command, tmp_path):
    """The page allows no script, so a frame around it looks in."""
    assert command("demo", "-o", "out", FAST)[0] == 0
    look = """const page = this.contentDocument, images = [...page.images];
        document.title = [images.length, images.filter(each => each.naturalWidth > 0).length,
                          page.documentElement.scrollWidth].join(' ')"""
    Path("frame.html").write_text(f'<iframe src="out/report.html" width={width} onload="{look}">')
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    address = (tmp_path / "frame.html").as_uri()
    dom = subprocess.run(["chromium", *flags, address], capture_output=True, text=True, timeout=120)
    images, drawn, needed = map(int, re.search(r"<title>(.*)</title>", dom.stdout)[1].split())
    assert images == drawn >= 7
    assert needed <= width
