"""What goes to an emulated GPU, what comes back, and when the host waits for it."""

import functools
import re

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import calsweep
from calsweep.core.ranks import Ranks
from calsweep.kernels import check
from helpers import assert_same, overconfident

pytestmark = pytest.mark.usefixtures("no_first_look")

GPU = torch.device("cuda", 0)
SMALL = ["bootstrap={resamples:200,buckets:32}", "binning.bins=6"]  # the emulator is slow
ROWS = 240
LOGITS, LABELS = overconfident(ROWS, 5)
BAD = np.where(np.arange(ROWS)[:, None] % 50 == 7, np.nan, LOGITS)
KEYS = {
    "w": np.linspace(0.2, 3, ROWS),
    "unit": np.arange(ROWS) // 3,
    "model": ["a", "b"] * (ROWS // 2),
    "topic": ["x"] * 100 + ["y"] * (ROWS - 100),
}


def test_batches_are_cached_on_the_card_as_far_as_they_fit(emulator, write, run, block_bytes):
    block_bytes(4000)
    logits, labels = overconfident(160, 100)
    path = write(logits=logits, label=labels, options={"row_group_size": 80})
    check.require_sound(GPU, torch.float32, 100)

    def uploads(free_bytes, *overrides):
        emulator.free_bytes = free_bytes
        emulator.cuda.traces.clear()
        results = run(path, *SMALL, "split.folds=2", *overrides)
        assert_same(results, run(path, *SMALL, "split.folds=2", "device=cpu"), 2e-5)
        events = [event for trace in emulator.cuda.traces.values() for event in trace]
        return (
            sum(size for what, size in events if what == "upload" and size >= 4000) / logits.nbytes
        )

    assert uploads(1 << 30) == 1
    assert 1 < uploads(80_000, "memory_gb=100") < uploads(80_000) == uploads(1 << 30, "memory_gb=0")


def traffic(emulator, job):
    """The bytes that a job downloads, its waits for them, and the kernels that it launches."""
    emulator.cuda.traces.clear()
    emulator.launches.clear()
    results = job()
    events = [event for trace in emulator.cuda.traces.values() for event in trace]
    downloads = [size for what, size in events if what == "download"]
    return results, downloads, {launch.kernel for launch in emulator.launches}


@pytest.mark.parametrize(
    ("role", "settings", "kernels"),
    [
        ("logits", [], {"score", "temperature"}),
        ("probs", ["data.invalid=drop"], {"score", "temperature"}),
        (
            "confidence",
            ["data.id=unit", "calibrators=[none,temperature]"],
            {"score", "temperature"},
        ),
        (
            "logits",
            ["data.clip=0.001", "gate.epsilon=0.5"],
            {"score", "temperature", "add_scores", "add_derivatives", "add_columns"},
        ),
    ],
)
def test_ten_times_the_rows_bring_back_the_same_bytes(
    role, settings, kernels, emulator, write, run, block_bytes
):
    """With weights, models, slices and folds. Copies of the rows need the same passes to fit."""
    block_bytes(8000)
    logits = BAD if "data.invalid=drop" in settings else LOGITS
    values = {"logits": logits, "probs": softmax(logits, axis=1), "confidence": expit(logits[:, 0])}
    columns = {
        role: values[role],
        "label": LABELS,
        "correct": LABELS < 2,
        "fold": KEYS["unit"] % 2,
        **KEYS,
    }
    weights = ["data.weight=w"] * (logits is LOGITS)  # dropped rows' weights need their flags
    settings = [*SMALL, *settings, *weights, "data.by=model", "slices=topic"]
    settings += ["split.fold_column=fold"]
    check.require_sound(GPU, torch.float32, 2 if role == "confidence" else 5)
    fetched = []
    for copies in 1, 10:
        path = write(
            **{name: np.concatenate([column] * copies) for name, column in columns.items()}
        )
        results, downloads, launched = traffic(emulator, functools.partial(run, path, *settings))
        assert_same(results, run(path, *settings, "device=cpu"), 2e-5)
        assert launched == kernels | {"round_sums"}
        fetched.append(downloads)
    assert fetched[0] == fetched[1]


def test_labels_on_the_card_stay_there(emulator):
    check.require_sound(GPU, torch.float32, 5)
    fetched = []
    for copies in 1, 10:
        rows = [torch.from_numpy(np.concatenate([each] * copies)) for each in (LOGITS, LABELS)]
        settings, on_card = [*SMALL, "calibrators=none"], [each.to(GPU) for each in rows]
        results, downloads, _ = traffic(
            emulator, functools.partial(calsweep.evaluate, *on_card, settings)
        )
        assert_same(results, calsweep.evaluate(*rows, [*settings, "device=cpu"]), 2e-5)
        fetched.append(downloads)
    assert fetched[0] == fetched[1]


def test_tables_that_the_card_has_no_room_for_are_summed_on_the_host(emulator, write, run):
    path = write(logits=LOGITS, label=LABELS, **KEYS)
    settings = *SMALL, "slices=topic", "data.weight=w", "gate.epsilon=0.5"
    emulator.free_bytes = 1000
    assert_same(run(path, *settings, "device=cuda"), run(path, *settings, "device=cpu"), 2e-5)


def test_the_host_waits_only_for_batches_that_are_long_under_way(
    emulator, write, run, block_bytes, threads, monkeypatch
):
    block_bytes(200)
    threads(1)
    path, traces, fold = write(logits=LOGITS, label=LABELS), [], Ranks.fold

    def tracing(*arguments, **options):
        emulator.cuda.traces.clear()
        total = fold(*arguments, **options)
        traces.extend(map(list, emulator.cuda.traces.values()))
        return total

    monkeypatch.setattr(Ranks, "fold", tracing)
    run(path, *SMALL, "calibrators=none", "binning.scheme=width", "device=cuda")
    events = "".join(what[0] for what, _ in traces[-1])
    assert re.fullmatch(r"([su]+l){4}([su]+lw){6}([sul]*d+w)+", events)
    assert ("stage", 800) not in traces[-1]  # predictions are decoded into pinned memory
