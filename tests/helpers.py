"""Made-up predictions, and short ways to look into results."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

import calsweep
from calsweep.config.compose import compose_one
from calsweep.config.documents import read_given
from calsweep.config.groups import PACKAGED, OwnConfigs
from calsweep.stats import metrics
from calsweep.stats.metrics.forecast import FORECAST_METRICS

# Those of one classifier, and one label a row.
METRICS = {
    name: metric
    for name, metric in metrics.METRICS.items()
    if name not in ("macro_ece", "mutual_information", *FORECAST_METRICS)
}
BASIC_METRICS = "metrics=[accuracy,confidence,gap,nll,brier,ece,rmsce,mce]"


def overconfident(rows=500, classes=5, seed=0, temperature=2.0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    true = 2 * rng.standard_normal((rows, classes))
    return (true * temperature).astype(dtype), (true + rng.gumbel(size=true.shape)).argmax(axis=1)


def stated(rows, confidence=None, gap=0.0, seed=0):
    """Confidences, by default spread from 0.5 to 1, that are too high by `gap`."""
    rng = np.random.default_rng(rows + 10**6 * seed)
    confidence = rng.uniform(0.5, 1, rows) if confidence is None else np.full(rows, confidence)
    return {"confidence": confidence, "correct": rng.random(rows) < confidence - gap}


def vectors(matrix):
    matrix = np.asarray(matrix)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_table(columns):
    def column(values):
        return vectors(values) if isinstance(values, np.ndarray) and values.ndim == 2 else values

    return pa.table({name: column(values) for name, values in columns.items()})


def evaluate(*overrides, **columns):
    return calsweep.evaluate(data=as_table(columns), overrides=overrides)


def row(results, metric="ece", **where):
    """The one row of `metrics` for this metric: by default uncalibrated, and of the whole."""
    calibrator = "temperature" if metric == "temperature" else "none"
    where = {"metric": metric, "calibrator": calibrator, "slice": "all", **where}
    chosen = [pl.col(name).eq_missing(wanted) for name, wanted in where.items()]
    (found,) = results.metrics.filter(chosen).to_dicts()
    return found


def value(results, metric="ece", **where):
    return row(results, metric, **where)["value"]


def covers(results, metric, truth, **where):
    found = row(results, metric, **where)
    return found["ci_low"] <= truth <= found["ci_high"]


def width(results, metric="ece", **where):
    found = row(results, metric, **where)
    return found["ci_high"] - found["ci_low"]


def verdicts(results, **where):
    """Those that bind, by slice."""
    return dict(results.gates.filter("binding", **where).select("slice", "verdict").rows())


def rule(text):
    return f"gate.rules=[{{{text}}}]"


def warnings_of(results):
    return "\n".join(text for some in results.jobs["warnings"] for text in some)


def assert_same(first, second, tolerance=1e-11):
    """The same estimates and intervals, wherever they came from."""
    for table in "metrics", "bins", "comparisons", "gates", "conversations", "panel":
        frames = (getattr(each, table).drop("job", "source") for each in (first, second))
        assert_frame_equal(*frames, rel_tol=tolerance, abs_tol=tolerance)


def assert_same_tables(folder, expected):
    """As polars reads two results folders, but for when and where their jobs ran."""
    incidental = "^(planned|started|seconds_.*|threads|config)$"
    for table in "metrics", "bins", "calibrators", "comparisons", "gates", "jobs":
        frames = (
            pl.read_parquet(f"{each}/{table}").drop(incidental).sort("job", maintain_order=True)
            for each in (folder, expected)
        )
        assert_frame_equal(*frames, rel_tol=1e-11, abs_tol=1e-11)


def statuses(folder):
    return dict(pl.read_parquet(f"{folder}/jobs").select("step", "status").rows())


@contextlib.contextmanager
def started(*words, **options):
    """The command line in a process of its own, which does not outlive the test."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "calsweep", *words], **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def stall_at(monkeypatch, *sources):
    """Make other processes stop in these jobs until their flags, which hold the pid, are removed.

    Each job stalls only the first time. Gives a function that waits for a job's flag.
    """
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(_STALL % (set(sources),))
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("hook"), prepend=os.pathsep)

    def reached(source):
        wait_for(Path(f"{source}.pid").exists)
        return Path(f"{source}.pid")

    return reached


# It stops a job just before that writes its tables.
_STALL = """
import os, sys, time

def stall(event, arguments):
    if event == "os.mkdir" and ".writing-" in str(arguments[0]):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "attempt":
            frame = frame.f_back
        source = frame and frame.f_locals["job"].path
        if source in %r and not os.path.exists(f"{source}.seen"):
            with open(f"{source}.seen", "w") as file:
                file.write(str(os.getpid()))
            os.link(f"{source}.seen", f"{source}.pid")
            while os.path.exists(f"{source}.pid"):
                time.sleep(0.05)

sys.addaudithook(stall)
"""


def stall_rank(monkeypatch, rank):
    """Make that rank stop in the middle of scoring, once, until the file with its pid is removed.

    Gives a function that waits for it, and then gives the pid of every rank, and that file.
    """
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(_STALL_RANK % (os.path.abspath("hook"), rank))
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("hook"), prepend=os.pathsep)

    def reached(ranks):
        files = [Path(f"hook/{name}") for name in [*range(ranks), "stalled"]]
        texts = []

        def are_written():  # a second read could meet a rank that is rewriting its file
            texts[:] = [file.exists() and file.read_text() for file in files]
            return all(texts)

        wait_for(are_written)
        return list(map(int, texts[:-1])), files[-1]

    return reached


def has_ended(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


_STALL_RANK = """
import itertools, os, pathlib, sys, threading, time

folder, stalling, batches = pathlib.Path(%r), %r, itertools.count()

def patch():
    module = "calsweep.engine.summarise"
    while not (summariser := getattr(sys.modules.get(module), "Summariser", 0)):
        time.sleep(0.05)
    summarise = summariser.of_batch

    def stalled(self, batch):
        rank = self._plan.source.ranks.rank
        (folder / str(rank)).write_text(str(os.getpid()))
        if rank == stalling and next(batches) == 1 and not (folder / "seen").exists():
            (folder / "seen").touch()
            (folder / "stalled").write_text(str(os.getpid()))
            while (folder / "stalled").exists():
                time.sleep(0.05)
        return summarise(self, batch)

    summariser.of_batch = stalled

threading.Thread(target=patch, daemon=True).start()
"""


def choices(group):
    """The options of one of conf/'s groups."""
    return sorted(file.stem for file in Path(PACKAGED, group).glob("*.yaml"))


def from_file(*overrides, file=None):
    return compose_one(overrides, own=OwnConfigs(read_given(file)))


def daily(days, rows=200, gap=0.0, spread=0.0, seed=0):
    """A log from 2026-01-01 on. `gap` may be a function of each row's day and region."""
    rng, day = np.random.default_rng(seed), np.arange(days).repeat(rows)
    region, confidence = rng.choice(["eu", "us"], len(day)), rng.uniform(0.5, 0.9, len(day))
    gaps = (gap(day, region) if callable(gap) else gap) + rng.normal(0, spread, days)[day]
    clock = (rng.random(len(day)) * 86_400).astype("m8[s]")
    columns = {
        "time": (np.datetime64("2026-01-01") + day + clock).astype("M8[us]"),
        "confidence": confidence,
        "correct": rng.random(len(day)) < confidence - gaps,
        "region": region,
    }
    return pl.DataFrame(columns)
