import datetime
import os
import re
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, softmax

import calsweep
from calsweep.data import passes
from calsweep.engine.serving import apply
from helpers import overconfident, value

LOGITS, LABELS = overconfident(400)
RAGGED = [row[: max(2, label + 1)] for row, label in zip(LOGITS, LABELS, strict=True)]
KINDS = {
    "logits": ({"logits": LOGITS, "label": LABELS}, []),
    "ragged probabilities": ({"probs": list(map(softmax, RAGGED)), "label": LABELS}, []),
    "columns": ({f"z{k}": LOGITS[:, k] for k in range(5)} | {"label": LABELS}, ["data.logits=z*"]),
    "binary": ({"logits": LOGITS[:, 0], "label": LABELS == 0}, []),
    "binary, top": ({"probs": expit(LOGITS[:, 0]), "label": LABELS == 0}, ["data.target=top"]),
    "percent": (
        {"sure": (100 * expit(LOGITS[:, 0] / 3)).round(), "correct": LABELS == 0},
        ["data={confidence:sure,scale:[0,100]}"],
    ),
}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(apply, "BATCH_BYTES", 8000)
    monkeypatch.setattr(passes, "BATCH_BYTES", 5000)  # so that the two end at other rows


@pytest.mark.parametrize("kind", KINDS)
def test_its_output_scores_as_the_calibrator_did(kind, write, command, run):
    columns, overrides = KINDS[kind]
    names = [
        "temperature",
        "platt",
        "beta",
        "isotonic",
        "histogram",
        *["vector"] * (kind != "percent"),
    ]
    fit = write("fit.parquet", **{name: own[:200] for name, own in columns.items()})
    new = write("new.parquet", **{name: own[200:] for name, own in columns.items()})
    words = [*overrides, f"split.fit_path={fit}", f"calibrators=[{','.join(names)}]"]
    results = calsweep.run(new, "out", [*words, "bootstrap.resamples=0"])
    for name in names:
        assert command("apply", "out", new, "-o", "cal.parquet", "--calibrator", name)[0] == 0
        again, written = run("cal.parquet", "sweep=quick"), pl.read_parquet("cal.parquet")
        for metric in "nll", "brier":
            assert value(again, metric) == pytest.approx(
                value(results, metric, calibrator=name), rel=1e-5
            )
        if "top_class" in written:
            found = (
                written["top_confidence"].mean(),
                (written["top_class"] == written["label"]).mean(),
            )
            assert found == pytest.approx(
                [value(results, each, calibrator=name) for each in ("confidence", "accuracy")]
            )


@pytest.fixture
def fitted(preds):
    return value(calsweep.run(preds, "out"), "temperature")


def test_other_columns_stay_as_they_are_and_labels_are_not_needed(fitted, write, command):
    kept = {
        "word": pa.array(["a", None] * 200).dictionary_encode(),
        "when": [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * 400,
        "nested": [{"tokens": [1, 2]}] * 400,
        "top_class": np.arange(400, dtype=np.int16),
    }
    for part in "part=1/0.parquet", "part=2/0.parquet":
        write(f"new/{part}", logits=LOGITS, **kept)
    status, out, _ = command("apply", "out", "new", "-o", "made/cal.parquet")
    assert (status, "800 rows" in out, os.listdir("made")) == (0, True, ["cal.parquet"])
    written, original = (
        pq.read_table("made/cal.parquet"),
        pq.read_table("new/part=1/0.parquet", partitioning=None),
    )
    assert written.column_names == [
        *kept,
        "part",
        "probs",
        "calibrated_top_class",
        "top_confidence",
    ]
    assert written.select(list(kept)).schema == original.select(list(kept)).schema
    assert written.select(list(kept)).to_pylist() == original.select(list(kept)).to_pylist() * 2
    np.testing.assert_allclose(
        written["probs"].to_pylist()[400:], softmax(LOGITS / fitted, axis=1), atol=1e-6
    )
    assert pq.read_metadata("made/cal.parquet").num_row_groups > 4


def test_each_model_gets_its_own_fit(write, command):
    for name, scale in ("a", 1), ("b", 2):
        write(
            f"{name}.parquet",
            logits=np.vstack([LOGITS, 3 * LOGITS]) * scale,
            label=np.tile(LABELS, 2),
            size=np.repeat([7, 70], 400),
        )
    calsweep.run("?.parquet", "out", ["data.by=size"])
    new = write("new.parquet", logits=np.array([6, 2])[:, None] * LOGITS[0], size=["70", "7"])
    assert (
        "choose the job with --source, as one of 'a.parquet', 'b.parquet'"
        in command("apply", "out", new, "-o", "cal")[2]
    )
    assert command("apply", "out", new, "-o", "cal", "--source", "./b.parquet")[0] == 0
    np.testing.assert_allclose(*pl.read_parquet("cal")["probs"].to_list(), atol=1e-5)
    for columns, words in ({"size": [7, 8]}, "row 1 .* no calibrator"), ({}, "no column 'size'"):
        path = write(logits=LOGITS[:2], **columns)
        assert re.search(
            words, command("apply", "out", path, "-o", "cal", "--source", "a.parquet")[2]
        )


BAD = np.where(np.arange(400)[:, None] == 333, np.nan, LOGITS)


@pytest.mark.parametrize(
    ("columns", "words", "message"),
    [
        ({"logits": BAD}, [], "column 'logits', row 333"),
        ({"logits": LOGITS[:, :3]}, [], "3 classes, but the calibrator was fitted on 5"),
        ({"logits": [[1.0] * 6]}, [], "6 classes, but the calibrator was fitted on 5"),
        ({"probs": softmax(LOGITS, axis=1)}, ["data.probs=probs"], "was fitted on logits"),
        ({"z": LOGITS}, [], "no column"),
        ({"logits": LOGITS}, ["--calibrator", "temprature"], "Did you mean 'temperature'"),
        ({"logits": LOGITS}, ["metrics=ece"], "only settings under `data`"),
    ],
)
def test_refused_and_nothing_is_lost(columns, words, message, fitted, write, command):
    new, earlier = write("new.parquet", **columns), write("cal.parquet", mine=[1])
    status, _, err = command("apply", "out", new, "-o", earlier, "--force", *words)
    assert (status, message in err) == (2, True), err
    assert pl.read_parquet(earlier).columns == ["mine"]
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_shorter_rows_than_the_fits_are_pointed_out(fitted, write, command):
    status, _, err = command("apply", "out", write(logits=list(LOGITS[:, :3])), "-o", "cal")
    assert (status, "3 classes at most, and the calibrator was fitted on 5" in err) == (0, True)


def test_bad_rows_can_be_left_null_and_columns_renamed(fitted, write, command):
    words = "data.invalid=drop", "data.logits=z"
    status, _, err = command(
        "apply", "out", write("new.parquet", z=BAD), "-o", "cal.parquet", *words
    )
    assert (status, "1 invalid prediction" in err) == (0, True)
    written = pl.read_parquet("cal.parquet")
    assert (written.null_count().row(0), written.row(333), len(written["probs"][334])) == (
        (1, 1, 1),
        (None,) * 3,
        5,
    )


def test_classes_in_another_order_than_the_fits(write, command):
    columns = {"z_cat": LOGITS[:, 0], "z_dog": LOGITS[:, 1]}
    calsweep.run(
        write(**columns, label=LABELS % 2), "out", ["data.logits=z_*", "calibrators=vector"]
    )
    command("apply", "out", "preds.parquet", "-o", "plain")
    command("apply", "out", write(**dict(reversed(columns.items()))), "-o", "cal")
    assert pl.read_parquet("cal")["probs"].equals(pl.read_parquet("plain")["probs"])
    err = command("apply", "out", write(z_dog=LOGITS[:, 0], z_eel=LOGITS[:, 1]), "-o", "cal")[2]
    assert "was fitted on 'cat', 'dog'" in err


def test_several_models_must_be_told_apart(write, command):
    path = write(logits=LOGITS, label=LABELS, model=["a", "b"] * 200)
    calsweep.run(path, "out", ["data.by=model"])
    status, _, err = command("apply", "out", path, "-o", "cal", "data.by=[]")
    assert (status, "cannot tell the 2 fitted models apart" in err) == (2, True)


def test_results_without_a_fit(preds, command):
    calsweep.run(preds, "out", ["sweep=quick"])
    assert "no calibrator was fitted" in command("apply", "out", preds, "-o", "cal")[2]


@pytest.mark.parametrize(
    "settings", [[], ["data.logits=[z_cat,z_dog,z_ant]"], ["data.classes=[cat,dog,ant]"]]
)
def test_named_columns_in_another_order(settings, write, command):
    names, (logits, label) = np.array(["cat", "dog", "ant"]), overconfident(classes=3)
    columns = {f"z_{name}": column for name, column in zip(names, logits.T, strict=True)}
    command(
        "run", write("fit.parquet", **columns, label=names[label]), "data.logits=z_*", "-o", "r"
    )
    new = write("new.parquet", **dict(sorted(columns.items())))
    command("apply", "r", new, "-o", "out.parquet", *settings)
    assert (pl.read_parquet("out.parquet")["top_class"] == logits.argmax(1)).all()


def test_threads_change_no_byte(fitted, write, command, threads):
    new = write("new.parquet", logits=np.tile(LOGITS, (10, 1)), row=np.arange(4000))
    for count in 1, 4:
        threads(count)
        assert command("apply", "out", new, "-o", f"{count}.parquet")[0] == 0
    assert pq.read_metadata("4.parquet").num_row_groups > 10
    assert Path("1.parquet").read_bytes() == Path("4.parquet").read_bytes()


def test_new_rows_that_look_like_another_kind_are_refused(fitted, write, command):
    new = write("new.parquet", logits=softmax(LOGITS, axis=1))
    status, _, error = command("apply", "out", new, "-o", "cal.parquet")
    assert (status, "set data.logits=logits" in error) == (2, True)
    assert command("apply", "out", new, "-o", "cal.parquet", "data.logits=logits")[0] == 0


@pytest.mark.parametrize("flag", ["gave_up", "null"])
def test_the_fits_column_of_abstentions_holds(flag, write, command):
    """Under null, the column `abstained` means something else."""
    columns = {"gave_up": np.arange(400) == 3, "abstained": ["maybe"] * 400}
    fit = write("fit.parquet", logits=LOGITS, label=LABELS, **columns)
    assert command("run", fit, "-o", "out", f"data.abstained={flag}")[0] == 0
    logits = np.where(columns["gave_up"][:, None] & (flag != "null"), np.nan, LOGITS)
    new = write("new.parquet", logits=logits, **columns)
    assert command("apply", "out", new, "-o", "cal.parquet")[0] == 0
    assert pl.read_parquet("cal.parquet")["probs"].null_count() == (flag != "null")


def test_a_reading_that_the_fit_insisted_on_holds(write, command):
    path = write(logits=np.linspace(0, 1, 400), label=np.arange(400) % 3 > 0)
    assert command("run", path, "data.logits=logits", "-o", "out")[0] == 0
    assert command("apply", "out", path, "-o", "cal.parquet")[0] == 0


@pytest.mark.parametrize("blank", ["", "NA"])
def test_flags_that_text_leaves_blank(blank, write, command):
    command("run", write(logits=LOGITS[:, 0], label=LABELS == 0), "-o", "out")
    Path("new.csv").write_text(f"logits,unanswered\n2,{blank}\n-1,{blank}\n")
    assert command("apply", "out", "new.csv", "-o", "cal.parquet")[0] == 0
    assert pl.read_parquet("cal.parquet")["probs"].null_count() == 0
