"""Inputs that the first release got wrong with no warning, and what a run says of its results."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from rich.text import Text

import calsweep
from calsweep import InputError
from calsweep.engine import pipeline
from calsweep.io.results.text import table
from helpers import assert_same, evaluate, overconfident, row, stated, value

LOGITS, LABELS = overconfident(200)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [([40.0, 50.0], [0, 1]), ([-50.0, -40.0], [0, 1]), ([[40.0, 0, 0], [45.0, 0, 0]], [1, 0])],
)
def test_auroc_of_large_logits(logits, labels):
    assert (
        value(calsweep.evaluate(logits, labels, ["metrics=auroc", "calibrators=none"]), "auroc")
        == 1
    )


def test_isotonic_between_subnormal_knots(write, run, command):
    results = run(
        write(probs=[1e-310, 3e-310, 3e-310, 0.9], label=[0, 1, 0, 1]),
        "calibrators=isotonic",
        "split.fit_path=preds.parquet",
    )
    command("apply", "out0", write("new.parquet", probs=[2e-310]), "-o", "applied.parquet")
    assert pl.read_parquet("applied.parquet")["probs"].item() == pytest.approx(0.25)
    module = calsweep.calibrator(results, "isotonic")
    assert module(torch.tensor([2e-310], dtype=torch.float64)).item() == pytest.approx(0.25)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("unused_rows", [0, 400_000])
def test_a_file_that_changes_while_it_is_read(name, in_place, unused_rows, run, monkeypatch):
    """It keeps its size, its time, and for text its first and last rows."""
    frame = pl.DataFrame({"confidence": [0.25, 0.75] * 30_000, "correct": [0, 1] * 30_000})
    frame = pl.concat(
        [
            frame,
            pl.DataFrame({"confidence": 0.5, "correct": [-100]}).sample(
                unused_rows, with_replacement=True
            ),
        ]
    )

    def save(rows, path):
        plain = {"compression": "none", "use_dictionary": False}
        rows.write_csv(path) if name == "a.csv" else pq.write_table(rows.to_arrow(), path, **plain)
        os.utime(path, (1e9, 1e9))

    def replace_and_fit(*arguments):
        save(
            pl.concat([frame[:20_000], frame[20_000:40_000].reverse(), frame[40_000:]]),
            name if in_place else "other",
        )
        if not in_place:
            os.replace("other", name)
        return fit(*arguments)

    save(frame, name)
    fit = pipeline.fit_calibrators
    monkeypatch.setattr(pipeline, "fit_calibrators", replace_and_fit)
    with pytest.raises(InputError, match="changed while it was read"):
        run(name, "memory_gb=0")


def test_copies_and_litter_in_a_results_folder(preds, run, command):
    expected = run(preds)
    for part in list(Path("out0").glob("*/*.parquet")):
        part.with_name(f"._{part.name}").write_bytes(b"\0\5\x16\7")
    assert_same(calsweep.load("out0"), expected, 0)
    for part in list(Path("out0").glob("*/[!.]*.parquet")):
        shutil.copy(part, part.with_stem(f"{part.stem} (1)"))
    with pytest.warns(UserWarning, match="polars reads every file"):
        assert_same(calsweep.load("out0"), expected, 0)
    status, out, err = command("run", preds, "-o", "out0")
    assert (status, "1 skipped" in out, "Remove any copy" in err) == (0, True, True)
    for part in Path("out0").glob(f"*/{expected.jobs['job'][0]}.parquet"):
        part.unlink()
    assert_same(calsweep.load("out0"), expected, 0)


@pytest.mark.parametrize("name", ["${data.label}", "???", "a${b}c", "🙂"])
def test_names_that_look_like_interpolations(name, write, run, command):
    path = write(name, logits=LOGITS, label=LABELS, **{name: ["x", "y"] * 100})
    results = run(path, f"data.by='{name}'", f"slices='{name}'")
    assert set(results.metrics["slice_by"]) == {"all", name}
    Path("again.yaml").write_text(results.jobs["config"].item(), "utf-8")
    assert_same(calsweep.run(out="again", config="again.yaml"), results, 0)
    assert_same(
        calsweep.evaluate(
            data=pl.from_arrow(pq.read_table(f"./{path}")),
            overrides=[f"data.by='{name}'", f"slices='{name}'"],
        ),
        results,
    )
    assert command("apply", "out0", path, "-o", "new.parquet")[0] == 0


def test_an_interpolation_is_still_one(preds, run):
    assert set(run(preds, "slices=${data.label}").metrics["slice_by"]) == {"all", "label"}


def test_hals_resource_consistency_leaves_out_costs_of_0():
    costs = [0, 2, 3, 4, 0, 0, 0, 5]
    settings = "studies=repeats", "data={id:task,resources:cost}"
    results = evaluate(*settings, **stated(8), task=[0] * 4 + [1] * 4, cost=costs)
    assert value(results, "resource_consistency") == pytest.approx(np.exp(-1 / 3))


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1), ("f4", 1), ("f8", 100)])
def test_hals_calibration_has_the_edges_of_linspace(dtype, scale):
    percent = np.arange(0, 101, 5).repeat(4)
    confidence, correct = percent / 100, np.random.default_rng(0).random(84) < 0.5
    bins = np.linspace(0, 1, 11)[1:-1].searchsorted(confidence, side="right")
    ece = np.abs(np.bincount(bins, confidence - correct)).sum() / 84
    settings = "studies=repeats", f"data={{id:task,scale:{[0, 100] if scale > 1 else 'null'}}}"
    stored = (percent if scale > 1 else confidence).astype(dtype)
    results = evaluate(*settings, confidence=stored, correct=correct, task=np.arange(84) // 2)
    assert value(results, "predictability_calibration") == pytest.approx(1 - ece, 1e-6)


def test_hals_harm_with_no_violation():
    results = evaluate(
        "studies=severity",
        "gate.rules=[{metric:harm,min:0.5}]",
        **stated(50),
        severity=["none"] * 50,
    )
    harm = row(results, "harm")
    assert (harm["value"], harm["ci_low"], harm["ci_high"]) == (1, 0, 1)
    assert set(results.gates.filter(metric="harm")["verdict"]) == {"inconclusive"}


def test_a_message_names_its_file_once(write, command):
    Path("in").mkdir()
    Path("in/cut.parquet").write_bytes(b"PAR1 and no more")
    Path("in/link.parquet").symlink_to("absent")
    Path("in/latin.csv").write_bytes("confidence,correct,é\n0.5,1,é\n0.5,0,é\n".encode("cp1252"))
    write("in/bad.parquet", confidence=[2.0], correct=[1])
    write("in/one.parquet", confidence=[0.5], correct=[1])
    for more in [], ["-m", "binning.bins=5,6"]:
        lines = command("run", "in/*", *more)[2].splitlines()
        assert {len(re.findall(r"in/\w+\.", line)) for line in lines} == {1}
        assert len(lines) >= 4


def test_a_valid_file_is_not_called_damaged(preds, run, monkeypatch):
    def refuse(*_, **__):
        raise failure

    monkeypatch.setattr(pq, "ParquetFile", refuse)
    for failure, words in [
        (PermissionError(13, f"Failed to open local file './{preds}'"), "Permission denied"),
        (OSError("Could not read encrypted metadata, no decryption found"), "a feature"),
        (pq.core.pa.ArrowNotImplementedError("LZO codec support not implemented"), "a feature"),
    ]:
        with pytest.raises(InputError, match=words) as raised:
            run(preds)
        assert ("damaged" in str(raised.value), str(raised.value).count(preds)) == (False, 1), (
            failure
        )


def test_one_long_name_widens_only_its_own_row():
    names = ["law", "x" * 300, "art", "maths"]
    lines = table("ece", ["slice"], {(name,): {"value": Text("0.1")} for name in names})
    assert sorted(line.cell_len for line in lines)[-2:] == [len("slice  value"), 305]
