"""No result outlives what it was computed from."""

import os
from pathlib import Path

import pytest

import calsweep
from calsweep.core import machine
from calsweep.io.storage import location
from helpers import stated

GATE = "gate.epsilon=0.1"


def test_a_job_of_an_earlier_revision_is_done_again(preds, command, monkeypatch):
    with monkeypatch.context() as patch:
        earlier = machine.versions() | {machine.REVISION_KEY: "1"}
        patch.setattr(machine, "versions", lambda: earlier)
        command("run", preds, "-o", "out")
    assert "1 job done" in command("run", preds, "-o", "out")[1]
    assert "1 skipped" in command("run", preds, "-o", "out")[1]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_change_that_keeps_the_size_and_the_time(is_large, command, monkeypatch):
    if is_large:
        monkeypatch.setattr(location, "_SMALL_BYTES", 1000)
        monkeypatch.setattr(location, "_END_BYTES", 100)
    for middle, status in ("0.9,1\n", 0), ("0.9,0\n", 3):
        ends = ("0.9,1\n" * 4 + "0.9,0\n") * 100
        Path("a.csv").write_text(f"confidence,correct\n{ends}{middle * 1000}{ends}")
        os.utime("a.csv", (10**9, 10**9))
        assert command("run", "a.csv", "-o", "out", GATE, "calibrators=none")[0] == status


def test_no_pass_stands_after_a_rerun_that_failed(write, command):
    words = "run", write(**stated(2000)), "-o", "out", GATE
    assert (command(*words)[0], command("report", "out")[0]) == (0, 0)
    write(**stated(2000) | {"confidence": [2.0] * 2000})
    assert command(*words)[0] == 2
    assert calsweep.leaderboard("out").select("rank", "verdict").rows() == [(None, "inconclusive")]
    assert not Path("out/report.html").exists()
