"""calsweep inside other programs and under their limits. Threads and Hydra are in config/."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import calsweep
from calsweep.core import machine
from calsweep.engine import pipeline
from helpers import started

FORKING = """
import multiprocessing, torch, calsweep

logits, labels = torch.randn(100_000, 40), torch.randint(40, (100_000,))

def child():
    with calsweep.Writer("child.parquet", sketch=True) as writer:
        writer.write(logits, labels)
    try:
        print(calsweep.evaluate(logits.half(), labels).jobs["rows_read"][0], flush=True)
    except calsweep.InputError as error:
        print(error, flush=True)

def fork():
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(100)
    process.kill()

torch.set_num_threads(2)
logits.softmax(1)
calsweep.Accumulator()
fork()
calsweep.evaluate(logits, labels)
fork()
"""


@pytest.mark.slow
def test_a_forked_child_works_or_refuses():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    after_torch, after_calsweep = done.stdout.splitlines()
    assert after_torch == "100000"
    assert "multiprocessing_context='spawn'" in after_calsweep


@pytest.mark.parametrize(
    ("exhaust", "words"),
    [
        (lambda: np.empty(1 << 60, np.int8), "on the host, of which .* Raise the limit"),
        (lambda: torch.empty(1 << 58), "on the host"),
        (lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA")), "on the GPU"),
    ],
)
def test_running_out_of_memory_is_explained(exhaust, words, preds, command, monkeypatch):
    monkeypatch.setattr(pipeline, "summarise", lambda *_: exhaust())
    with pytest.raises(MemoryError, match=words):
        calsweep.run(preds, "out")
    status, _, err = command("run", preds)
    assert (status, err.startswith("error: The job ran out of memory")) == (1, True)


def test_a_merge_that_would_abort_the_process_is_not_begun(monkeypatch):
    meter, data = calsweep.Accumulator(["data.id=id", "calibrators=none"]), {"id": np.arange(10**6)}
    meter.update(confidence=np.full(10**6, 0.5), correct=np.ones(10**6, bool), data=data)
    monkeypatch.setattr("calsweep.data.keys.counts._MANY_ROWS", 10**4)
    monkeypatch.setattr(machine, "available_memory", lambda: 3 * 10**6)
    with pytest.raises(MemoryError):
        meter.compute()


def test_periods_where_pandas_is_not_loaded():
    months = pd.period_range("2024-01", periods=2, freq="M").repeat(5)
    pd.DataFrame({"confidence": 0.5, "correct": 1, "month": months}).to_parquet("a.parquet")
    with started("run", "a.parquet", "slices=month") as process:
        assert "month=2024-02" in process.communicate()[0]
