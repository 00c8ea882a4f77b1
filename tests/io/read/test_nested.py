"""Columns with a level of nesting more than they need give the plain ones' results."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import calsweep
from calsweep import InputError
from helpers import as_table, assert_same, overconfident, vectors

LOGITS, LABELS = overconfident(60, 3, dtype=np.float64)
SCORES, IS_ONE, HOT = LOGITS[:, 0], (LABELS == 0).astype(int), np.eye(3, dtype=int)[LABELS]
VECTORS, BINARY = calsweep.evaluate(LOGITS, LABELS), calsweep.evaluate(SCORES, IS_ONE)
SPARK = [{"type": 1, "size": None, "indices": None, "values": row} for row in LOGITS.tolist()]
COLUMNS = {
    "(N, 1)": ({"logits": SCORES[:, None].tolist(), "label": IS_ONE[:, None].tolist()}, [], BINARY),
    "one-hot": ({"logits": LOGITS.tolist(), "label": HOT.tolist()}, [], VECTORS),
    "[1, K]": ({"logits": LOGITS[:, None].tolist(), "label": LABELS.tolist()}, [], VECTORS),
    "paths": (
        {
            "out": [{"z": row, "note": "a"} for row in LOGITS.tolist()],
            "ref": [{"human": {"vote": label}} for label in LABELS.tolist()],
        },
        ["data.logits=out.z", "data.label=ref.human.vote"],
        VECTORS,
    ),
    "a field for each class": (
        {
            "z": [dict(zip("abc", row, strict=True)) for row in LOGITS.tolist()],
            "label": ["abc"[label] for label in LABELS],
        },
        ["data.logits=z.*"],
        VECTORS,
    ),
    "the very name wins": (
        {"logits": LOGITS.tolist(), "a": [{"b": 0}] * 60, "a.b": LABELS.tolist()},
        ["data.label=a.b"],
        VECTORS,
    ),
}


def save(table, name):
    if name == "memory":
        return
    rows = table.to_pylist()
    {
        "a.parquet": lambda: pq.write_table(table, name, row_group_size=25),
        "a.arrow": lambda: pl.from_arrow(table).write_ipc(name),
        "a.jsonl": lambda: Path(name).write_text("".join(json.dumps(row) + "\r" for row in rows)),
        "a.json": lambda: Path(name).write_text(json.dumps(rows, indent=2)),
    }[name]()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl", "a.json", "memory"])
@pytest.mark.parametrize("case", COLUMNS)
def test_in_every_format(case, name, run):
    columns, overrides, expected = COLUMNS[case]
    save(table := pa.table(columns), name)
    if name == "memory":
        assert_same(calsweep.evaluate(data=table, overrides=overrides), expected)
    else:
        assert_same(run(name, *overrides), expected)


def test_other_writers(run, write, command):
    assert_same(run(write(logits=vectors(SCORES[:, None]), label=vectors(IS_ONE[:, None]))), BINARY)
    np.savez("a.npz", logits=LOGITS[:, None], label=HOT)
    assert_same(run("a.npz"), VECTORS)
    rows = zip(LOGITS.tolist(), LABELS, strict=True)
    lines = (f'"tensor([{row}])",tensor({label})\n' for row, label in rows)
    Path("a.csv").write_text("logits,label\n" + "".join(lines))
    assert_same(run("a.csv"), VECTORS)
    assert_same(run(write("spark.parquet", logits=SPARK, label=LABELS)), VECTORS)
    assert command("apply", "out3", "spark.parquet", "-o", "new.parquet")[0] == 0
    assert pl.read_parquet("new.parquet")["top_class"].to_list() == LOGITS.argmax(1).tolist()


def test_a_path_that_the_first_rows_lack(run):
    rows = [
        {"confidence": 0.5, "correct": 1} | {"meta": {"x": 7} if n > 150 else None}
        for n in range(200)
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    counts = run("a.jsonl", "slices=meta.x").metrics.select("slice", "n").unique()
    assert dict(counts.rows()) == {"all": 200, None: 151, "7": 49}


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"label": np.where(np.arange(60)[:, None] == 31, 0.5, HOT)}, "row 31 .* not one-hot"),
        (
            {"logits": [[row] * (1 + (n == 40)) for n, row in enumerate(LOGITS.tolist())]},
            "row 40 .* 2 items",
        ),
        ({"logits": [*SPARK[:59], SPARK[0] | {"type": 0}]}, "row 59 .* sparse"),
        ({"label": [{"human": 0}] * 60}, "as in data.label=label.human"),
    ],
)
def test_what_cannot_be_made_plain(columns, words, write, run):
    with pytest.raises(InputError, match=words):
        run(write(**{"logits": LOGITS, "label": LABELS} | columns, options={"row_group_size": 25}))


def test_one_hot_labels_do_not_pass_for_listed_ones(write, run):
    with pytest.raises(InputError, match="a single value"):
        run(write(logits=LOGITS, label=HOT), "data.classes=[2,1,0]")
    with pytest.raises(InputError, match="Give one for each prediction"):
        calsweep.evaluate(LOGITS, HOT, ["data.classes=[2,1,0]"])


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_lists_of_classes_or_outcomes_do_not_pass_for_one_hot(name, run):
    save(pa.table({"logits": [[0, 1]] * 4, "label": [[1], [0, 1]] * 2}), name)
    with pytest.raises(InputError, match=r"not one-hot|not a"):
        run(name)
    save(pa.table({"confidence": [0.5] * 4, "correct": [[0, 1]] * 4}), name)
    with pytest.raises(InputError, match="correct"):
        run(name)


Z, Y = torch.from_numpy(LOGITS), torch.from_numpy(LABELS)


@pytest.mark.parametrize(
    ("logits", "labels", "expected"),
    [
        (SCORES[:, None], IS_ONE[:, None], BINARY),
        (Z[:, :1], IS_ONE.tolist(), BINARY),
        (Z, Y[:, None], VECTORS),
        (Z, torch.from_numpy(HOT).float(), VECTORS),
        (LOGITS.tolist(), HOT, VECTORS),
        (list(Z.split(25)), list(Y.split(25)), VECTORS),
        (np.array_split(LOGITS, 4), LABELS, VECTORS),
        (list(Z.split(1)), list(Y), VECTORS),
        (list(Z), list(Y), VECTORS),
        (list(Z[:, 0].split(20)), list((Y == 0).split(20)), BINARY),
    ],
)
def test_arrays(logits, labels, expected):
    assert_same(calsweep.evaluate(logits, labels), expected)


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_numpy_savetxt(delimiter, run):
    header = delimiter.join(["z0", "z1", "z2", "label", "group"])
    np.savetxt("a.txt", np.c_[LOGITS, LABELS, IS_ONE], delimiter=delimiter, header=header)
    expected = calsweep.evaluate(LOGITS, LABELS, ["slices=group"], data={"group": IS_ONE})
    assert_same(run("a.txt", "data.logits=z*", "slices=group"), expected)
    np.savetxt(
        "b.txt",
        np.c_[np.full(60, 0.5), LABELS, LABELS],
        "%.3E",
        delimiter,
        header=delimiter.join(["confidence", "said", "label"]),
    )
    assert run("b.txt", "data.prediction=said").to_dict()["accuracy"] == 1


def test_columns_aligned_with_spaces(run):
    frame = pd.DataFrame(
        {"logits": SCORES.round(3), "label": IS_ONE, "topic": ['"a  b"', "c"] * 30}
    )
    Path("a.txt").write_text("From run 3\n" + frame.to_string() + "\n")
    data = {"topic": ["a  b", "c"] * 30}
    assert_same(
        run("a.txt", "slices=topic"),
        calsweep.evaluate(SCORES.round(3), IS_ONE, ["slices=topic"], data=data),
    )


def test_delta_coded_text(run):
    table = as_table({"logits": LOGITS, "label": LABELS, "id": [f"q{n}" for n in range(60)]})
    duckdb.from_arrow(table).query("t", "copy t to 'a.parquet' (parquet_version v2)")
    assert "DELTA" in str(pq.read_metadata("a.parquet").row_group(0).column(2).encodings)
    assert_same(
        run("a.parquet", "data.id=id"), calsweep.evaluate(data=table, overrides=["data.id=id"])
    )


@pytest.mark.parametrize(
    "frequency", ["Y", "Q", "Q-MAR", "M", "W", "W-MON", "W-SAT", "D", "h", "15min"]
)
def test_periods_and_durations_have_readable_names(frequency, run):
    periods = pd.period_range("2024-01-01", periods=2, freq=frequency)
    frame = pd.DataFrame({"logits": SCORES, "label": IS_ONE, "when": periods.repeat(30)})
    frame["took"] = pd.to_timedelta([3600, 90.5] * 30, "s")
    frame.to_parquet("a.parquet")
    frame.to_feather("a.feather")
    in_memory = calsweep.evaluate(data=frame, overrides=["slices=[when,took]"])
    for results in (
        in_memory,
        run("a.parquet", "slices=[when,took]"),
        run("a.feather", "slices=[when,took]"),
    ):
        _, *names, short, long = results.metrics["slice"].unique(maintain_order=True)
        assert (short, long) == ("1m 30s 500ms", "1h")
        for name, period in zip(names, periods, strict=True):
            assert str(period).startswith(name.replace("T", " "))
