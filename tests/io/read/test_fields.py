"""Paths into structs, maps and JSON, wherever a setting names a column."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import calsweep
from helpers import assert_same, overconfident, value

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")

ROWS = 120
LOGITS, LABELS = overconfident(ROWS, 3, dtype=np.float64)
FLAT = {
    "logits": LOGITS.tolist(),
    "label": LABELS.tolist(),
    "weight": (1 + np.arange(ROWS) % 3 / 2).tolist(),
    "id": (np.arange(ROWS) // 4).tolist(),
    "turn": (np.arange(ROWS) % 4).tolist(),
    "model": ["a", "b"] * (ROWS // 2),
    "group": [True, False, False] * (ROWS // 3),
    "part": ["val"] * 40 + ["test"] * 80,
    "tokens": list(range(1, ROWS + 1)),
    "actions": [["go", "stop"], ["go"], ["look"]] * (ROWS // 3),
}
OBJECTS = [{"x": dict(zip(FLAT, cells, strict=True))} for cells in zip(*FLAT.values(), strict=True)]
SETTINGS = [
    *(f"data.{key}=in.x.{key}" for key in ("logits", "label", "weight", "id", "turn", "actions")),
    *("data.by=in.x.model", "slices=in.x.group", "split.column=in.x.part"),
    *("data.resources=in.x.tokens", "studies=[drift,repeats]", "slice_bins={in.x.tokens: 2}"),
]


def as_lines(rows):
    Path("a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "a.jsonl"


def as_csv(cells):
    pd.DataFrame({"in": cells}).to_csv("a.csv")
    return "a.csv"


FORMS = {
    "struct": lambda write: write(**{"in": OBJECTS}),
    "json in parquet": lambda write: write(**{"in": list(map(json.dumps, OBJECTS))}),
    "json in a struct": lambda write: write(**{"in": [{"x": json.dumps(o["x"])} for o in OBJECTS]}),
    "json lines": lambda _: as_lines({"in": one} for one in OBJECTS),
    "json in json": lambda _: as_lines({"in": {"x": json.dumps(one["x"])}} for one in OBJECTS),
    "json in csv": lambda _: as_csv(list(map(json.dumps, OBJECTS))),
    "python in csv": lambda _: as_csv(OBJECTS),
}


@pytest.fixture(scope="module")
def expected():
    flat = {f"in.x.{name}": values for name, values in FLAT.items()}
    return calsweep.evaluate(data=flat, overrides=SETTINGS)


@pytest.mark.parametrize("form", FORMS)
def test_every_setting_takes_a_path(form, write, run, expected):
    assert_same(run(FORMS[form](write), *SETTINGS), expected)


@pytest.mark.parametrize("cells", [OBJECTS, list(map(json.dumps, OBJECTS)), {"x": FLAT}])
def test_in_memory(cells, expected):
    assert_same(calsweep.evaluate(data={"in": cells}, overrides=SETTINGS), expected)


def test_a_field_for_each_class(write, run):
    scores = [dict(zip("abc", logits, strict=True)) for logits in FLAT["logits"]]
    maps = pa.array([list(some.items()) for some in scores], pa.map_(pa.string(), pa.float64()))
    expected = calsweep.evaluate(LOGITS, LABELS)
    for cells in maps, list(map(json.dumps, scores)):
        assert_same(run(write(s=cells, label=LABELS), "data.logits=s.*"), expected)


def test_apply_and_audit_take_paths(write, run, command):
    path = FORMS["json in csv"](write)
    run(path, "data.logits=in.x.logits", "data.label=in.x.label", "data.by=in.x.model")
    assert command("apply", "out0", path, "-o", "b.parquet")[0] == 0
    assert pl.read_parquet("b.parquet")["top_class"].to_list() == LOGITS.argmax(axis=1).tolist()
    assert command("audit", path, "-o", "c.parquet", "--size", "3", "data.id=in.x.id")[0] == 0
    assert len(pl.read_parquet("c.parquet")) == 12


@pytest.mark.parametrize(
    ("cell", "words"),
    [('{"p": 0.5', "not JSON"), ('{"p": "high"}', "is not double"), ('{"q": 1}', "NaN or null")],
)
def test_a_bad_cell_is_named(cell, words, write, run):
    path = write(reply=['{"p": 0.5}', cell], correct=[0, 1])
    with pytest.raises(calsweep.InputError, match=f"row 1.*{words}"):
        run(path, "data.confidence=reply.p")
    with pytest.raises(calsweep.InputError, match=r"no column 'reply\.r'"):
        run(path, "data.confidence=reply.r")


def test_replies_in_fences_and_refusals(write, run):
    replies = ['```json\n{"p": 0.5}\n```', "I cannot say.", '{"p": "high"}', '{"p": 0.7}']
    results = run(
        write(reply=replies, correct=[1] * 4), "data.confidence=reply.p", "data.invalid=drop"
    )
    assert (results.jobs["rows_dropped"][0], value(results, "confidence")) == (
        2,
        pytest.approx(0.6),
    )


def test_a_class_that_comes_late_is_not_lost(write, run):
    scores = [{"b": -2.0, "a": -0.2}] * 1000 + [{"c": -0.1, "a": -3.0}] * 1000
    settings = "data.logits=s.*", "data.absent=mask", "calibrators=none"
    assert (
        value(run(as_lines({"s": s, "label": "a"} for s in scores), *settings), "accuracy") == 0.5
    )
    with pytest.raises(calsweep.InputError, match=r"row 1000.*the field 'c'"):
        run(write(s=list(map(json.dumps, scores)), label=["a"] * 2000), *settings)
