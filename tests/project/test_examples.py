"""The programs in examples/."""

import ast
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
TEXTS = [str(ROOT / "docs" / page) for page in ("intervals.md", "calibrators.md")]


def output_of(example, *arguments):
    command = sys.executable, ROOT / "examples" / example, *arguments
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(printed, metric):
    (line,) = re.findall(rf"^{metric} .*", printed, re.MULTILINE)
    return [float(figure) for figure in re.findall(r"([\d.]+) \[", line)]


def test_a_plain_loop(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(f"{ROOT}/examples/plain_loop.py")
    before, after = figures(capsys.readouterr().out, "ece")
    assert after < before / 2
    probabilities = torch.export.load("served.pt2").module()(torch.ones(208, 20))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(208))


def test_an_ensemble_under_shift(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    results = runpy.run_path(f"{ROOT}/examples/ensemble.py")["results"]
    assert re.search(r"│ ensemble ┆ temperature ┆ 0\.\d", capsys.readouterr().out)
    assert Path("shift.png").read_bytes().startswith(b"\x89PNG")
    errors = results.metrics.filter(metric="ece", calibrator="none").sort("noise")
    single, ensemble = (errors.filter(method=name)["value"] for name in ("single", "ensemble"))
    assert (ensemble < single).all()
    assert ensemble.is_sorted()


@pytest.mark.slow
def test_two_ranks(run):
    printed = output_of("ddp.py")
    assert "Rows: 2,000" in printed
    from_files = run("preds.parquet").to_dict()["temperature"]
    assert figures(printed, "temperature") == [pytest.approx(from_files, abs=1e-3)]


@pytest.mark.slow
def test_lightning():
    logged = ast.literal_eval(output_of("with_lightning.py").splitlines()[-1])
    assert logged["temperature/nll"] < logged["nll"]


@pytest.mark.slow
def test_the_trainer():
    logged = ast.literal_eval(output_of("with_trainer.py").splitlines()[-1])
    assert float(logged["eval_nll"]) == pytest.approx(math.log(3), 0.2)  # three tokens may follow
    assert float(logged["eval_temperature"]) > 0


@pytest.mark.slow
def test_a_language_model_by_position():
    table = re.findall(r"^│ (\d+) +┆ (\d+) ", output_of("language_model.py", *TEXTS), re.MULTILINE)
    positions, counts = ([int(cell) for cell in column] for column in zip(*table, strict=True))
    assert positions == list(range(32))
    assert counts == sorted(counts, reverse=True) != counts[::-1]
