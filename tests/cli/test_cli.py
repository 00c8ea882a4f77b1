import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import calsweep
from calsweep.engine import pipeline
from calsweep.io.results.text import summarise
from helpers import as_table, choices, overconfident, row

LOGITS, LABELS = overconfident(120)


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"]])
def test_help_shows_examples_without_loading_the_engine(words):
    command = [sys.executable, "-X", "importtime", "-m", "calsweep", *words]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "calsweep run preds.parquet" in finished.stdout
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "calsweep.cli" in imported
    assert not imported & {"torch", "numba", "numpy", "pyarrow", "polars", "hydra"}
    assert "run" not in words or all(
        f"sweep={name}" in finished.stdout for name in choices("sweep")
    )


def test_version_and_no_command(command):
    assert command("--version")[:2] == (0, "calsweep 0.1.0\n")
    status, out, _ = command()
    assert (status, "examples:" in out) == (2, True)


def test_the_demo(command):
    status, out, err = command("demo")
    assert (status, err) == (0, "")
    (folder,) = Path("outputs").iterdir()
    assert str(folder) in out
    results = calsweep.load(folder)
    before, after = (
        row(results, model="smoothed", slice="0", calibrator=name)
        for name in ("none", "temperature")
    )
    assert after["ci_high"] < before["ci_low"]
    assert f"{before['value']:.4f} [{before['ci_low']:.4f}, {before['ci_high']:.4f}]" in out
    assert Path(results.jobs["source"].item()).stat().st_size < 1_000_000


def test_a_run_shows_its_results_and_is_otherwise_quiet(preds, command):
    status, out, err = command("run", "binning.bins=10", preds, "-o", "out", "metrics=[ece,nll]")
    assert (status, err) == (0, "")
    for number in calsweep.load("out").metrics["value"]:
        assert f"{number:.4f}" in out
    assert "ece (10 bins)" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    "words",
    [
        ["*.parquet"],
        ["{n}.parquet", "slices=topic"],
        ["0.parquet", "sweep=bins"],
        ["0.parquet", "sweep=temperatures", "slices=topic"],
        ["0.parquet", "1.parquet", "data.by=topic", "sweep=quick"],
        ["0.parquet", "calibrators=temperature", "metrics=temperature", "data.by=topic"],
        ["0.parquet", "-m", "metrics=nll,accuracy", "bootstrap.level=0.9,0.8"],
    ],
    ids=" ".join,
)
def test_the_summary_stays_short(words, write, command):
    for number in range(30):
        write(f"{number}.parquet", logits=LOGITS, label=LABELS, topic=["a", "b"] * 60)
    status, out, _ = command("run", *words, "bootstrap.resamples=400")
    assert status == 0
    assert 5 < len(out.splitlines()) < 60
    assert " more)" not in out


@pytest.mark.parametrize(
    "name",
    ["lr=0.1,wd=0.parquet", "run[1].parquet", "é #~${x}.parquet", "device=cpu", "a b/{c}.parquet"],
)
@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_path_that_exists_works_as_typed(name, flags, write, command):
    write(name, logits=LOGITS, label=LABELS)
    assert command("run", name, "-o", "out", *flags)[0] == 0
    assert pl.read_parquet("out/jobs")["source"].to_list() == [name]


def test_a_fit_path_that_exists_works_as_typed(preds, write, command):
    name = write("lr=1,2/${x}[é].parquet", logits=LOGITS, label=LABELS)
    assert command("run", preds, "-o", "out", "-m", f"split.fit_path={name}")[0] == 0
    assert pl.read_parquet("out/calibrators")["fitted_on"].to_list() == [name]


def test_a_glob_that_looks_like_an_override(write, command):
    write("lr=0.1/p.parquet", logits=LOGITS, label=LABELS)
    assert command("run", "lr={lr}/p.parquet", "-o", "out")[0] == 0
    assert pl.read_parquet("out/jobs")["lr"].to_list() == [0.1]


def test_users_text_stays_text(write, command):
    names = ["[bold]x[/red]", "\x1b[2Jy :smile:"]
    path = write("[red].parquet", logits=LOGITS, label=LABELS, **{"[/b]": names * 60})
    status, out, _ = command("run", path, "data.by='[/b]'", "-o", "[/i]")
    assert status == 0
    assert all(text in out for text in ["[/b]", "[/i]", "[bold]x[/red]", r"\x1b[2Jy :smile:"])
    assert "[red].parquet" in command("run", path, "data.label=y")[2]


def test_the_lowest_exit_status_that_is_not_0(preds, write, command, monkeypatch):
    bad = write("bad.parquet", other=[1])
    monkeypatch.setattr(pipeline, "measure", lambda *_: 1 / 0)
    status, _, err = command("run", bad, preds)
    assert (status, "ZeroDivisionError" in err, "no column" in err) == (1, True, True)


def test_an_interrupt_leaves_no_table(preds, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "measure", interrupt)
    assert command("run", preds, "-o", "out")[0] == 130
    assert not Path("out").exists()


def test_progress_on_a_terminal(preds):
    program = "from calsweep.cli import main, terminal; terminal._PATIENCE = 0; main()"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", program, "run", preds],
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        env=environment,
    ):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while more := screen.read(4096):
                shown += more
    assert b"measure" in shown
    assert b"%" in shown


@pytest.mark.parametrize("name", ["small", "meta-llama/Llama-3.1-70B-Instruct"])
def test_a_narrow_terminal_cuts_and_folds_nothing(name):
    table = as_table(
        {"logits": LOGITS, "label": LABELS, "model": [name] * 120, "noise": [0.1, 0.2] * 60}
    )
    results = calsweep.evaluate(
        data=table, overrides=["data.by=model", "slices=noise", "temperatures=1.5"]
    )
    lines = [line.plain for line in summarise(results.metrics, 80)]
    assert max(map(len, lines)) <= 80 or len(name) > 30
    figure = row(results, slice="0.2", calibrator="fixed")
    own = " ".join(line for line in lines if f"{name}  noise=0.2" in line)
    assert any(f"{figure['value']:.{digits}f} [" in own for digits in (3, 4))


def test_every_job_of_a_multirun_shows_its_figures(preds, command):
    _, out, _ = command(
        "run", preds, "-o", "out", "-m", "binning.bins=3,30", "bootstrap.level=0.8,0.9"
    )
    for figure in calsweep.load("out").metrics.filter(metric="ece").to_dicts():
        assert f"{figure['value']:.4f} [{figure['ci_low']:.4f}, {figure['ci_high']:.4f}]" in out
    assert "%" not in out
