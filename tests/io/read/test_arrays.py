"""Arrays, tensors, JSON keyed by id, text with no header, and frames of classes."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import softmax

import calsweep
from calsweep import InputError
from calsweep.io.read import array_shard
from helpers import assert_same, overconfident, warnings_of
from ranks import on_ranks

LOGITS, LABELS = overconfident(300, 3)
TENSORS = {"logits": torch.from_numpy(LOGITS), "label": torch.from_numpy(LABELS)}
FEW = "bootstrap.resamples=100"


@pytest.fixture
def clean(write, run):
    return run(write(logits=LOGITS, label=LABELS), FEW)


SAVED = {
    "a.pt": lambda name: torch.save(TENSORS, name),
    "old.pth": lambda name: torch.save(TENSORS, name, _use_new_zipfile_serialization=False),
    "graph.pt": lambda name: torch.save(
        {**TENSORS, "logits": TENSORS["logits"].clone().requires_grad_()}, name
    ),
    "more.pt": lambda name: torch.save({**TENSORS, "epoch": torch.tensor(3)}, name),
    "strided.pt": lambda name: torch.save(
        {**TENSORS, "logits": TENSORS["logits"].T.contiguous().T}, name
    ),
    "a.safetensors": lambda name: save_file(TENSORS, name),
}


@pytest.mark.parametrize("name", SAVED)
def test_tensors_give_the_clean_files_tables(name, clean, run, monkeypatch):
    monkeypatch.setattr(array_shard, "BATCH_BYTES", 500)
    SAVED[name](name)
    assert_same(run(name, FEW), clean)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_tensors_on_ranks(name, clean):
    SAVED[name](name)
    assert_same(on_ranks(3, name, FEW)[1], clean, 1e-9)


def test_a_compressed_file_of_tensors(clean, run):
    torch.save(TENSORS, "a.pt")
    Path("a.pt.gz").write_bytes(gzip.compress(Path("a.pt").read_bytes()))
    assert_same(run("a.pt.gz", FEW), clean)


def test_a_tuple_and_nested_dicts_name_their_tensors(clean, run):
    torch.save(tuple(TENSORS.values()), "pair.pt")
    assert_same(run("pair.pt", FEW, "data.logits=column_1", "data.label=column_2"), clean)
    torch.save({"test": TENSORS}, "nested.pt")
    assert_same(run("nested.pt", FEW, "data.logits=test.logits", "data.label=test.label"), clean)


def test_bfloat16_keeps_its_values(write, run):
    rounded = TENSORS["logits"].bfloat16()
    save_file({**TENSORS, "logits": rounded}, "a.safetensors")
    expected = run(write(logits=rounded.float().numpy(), label=LABELS), FEW)
    assert_same(run("a.safetensors", FEW), expected)


def test_numbers_beside_the_tensors_are_no_columns(run):
    torch.save(TENSORS, "plain.pt")
    torch.save({**TENSORS, "step": 500, "loss": 0.3}, "a.pt")
    assert_same(run("a.pt", FEW), run("plain.pt", FEW))
    with pytest.raises(InputError, match=r"'step' has the shape \(\)"):
        run("a.pt", "slices=step")


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({**TENSORS, "extra": Touches()}, "only tensors are ever loaded"),
        ({**TENSORS, "label": LABELS}, "it holds numpy.*only tensors"),
        ({**TENSORS, "name": "resnet"}, "'name' in it is a str, not a tensor"),
        ([TENSORS["logits"]], "a list, not a tensor. Join batches"),
        ({**TENSORS, "label": TENSORS["label"][1:]}, "differ in length"),
        ({**TENSORS, "logits": torch.zeros(300, 2, 3)}, "has the shape"),
    ],
)
def test_anything_but_a_tensor_for_each_column_is_refused_and_never_run(content, words, run):
    torch.save(content, "a.pt")
    with pytest.raises(InputError, match=f"^a.pt.*{words}"):
        run("a.pt")
    assert not Path("ran").exists()


def test_an_npy_of_objects_is_refused_and_never_run(run):
    np.save("logits.npy", np.array([Touches()], object))
    with pytest.raises(InputError, match="objects are pickles"):
        run("logits.npy")
    assert not Path("ran").exists()


def test_an_npy_that_was_saved_to_again_is_refused(run):
    with open("logits.npy", "wb") as file:
        for batch in np.split(LOGITS, 2):
            np.save(file, batch)
    with pytest.raises(InputError, match="more follows its array"):
        run("logits.npy")


def test_weights_beside_shards_are_left_out(write, run, clean):
    write("folder/a.parquet", logits=LOGITS, label=LABELS)
    torch.save(TENSORS, "folder/model.pt")
    assert_same(results := run("folder", FEW), clean)
    assert "another format: 'model.pt'" in warnings_of(results)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_keyed_by_id(indent, write, run):
    ids = [f"q{row // 2}.{row % 2}" for row in range(len(LABELS))]
    rows = (
        {"logits": z, "label": y} for z, y in zip(LOGITS.tolist(), LABELS.tolist(), strict=True)
    )
    Path("a.json").write_text(json.dumps(dict(zip(ids, rows, strict=True)), indent=indent))
    clean = write(logits=LOGITS.astype(float), label=LABELS, question=ids)
    assert_same(*(run(path, FEW, "data.id=question") for path in ("a.json", clean)))


def test_text_with_no_header_is_read_by_places(clean, run):
    np.savetxt("a.txt", np.c_[LOGITS, LABELS])
    with pytest.raises(InputError, match=r"it has no header.*column_1 to column_4"):
        run("a.txt")
    places = "data.logits=[column_1,column_2,column_3]", "data.label=column_4"
    assert_same(run("a.txt", FEW, *places), clean, 1e-5)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("role", ["logits", "probs"])
def test_a_frame_has_a_column_for_each_class(frame, role):
    values = LOGITS if role == "logits" else softmax(LOGITS, axis=1)
    names = np.array(["owl", "cat", "dog"])
    given = {role: frame(dict(zip(names.tolist(), values.T, strict=True)))}
    expected = calsweep.evaluate(**{role: values}, labels=LABELS, overrides=[FEW])
    for labels in LABELS, names[LABELS]:
        assert_same(calsweep.evaluate(**given, labels=labels, overrides=[FEW]), expected)
    meter = calsweep.Accumulator([FEW])
    for rows in slice(100), slice(100, None):
        meter.update(**{role: given[role][rows]}, labels=names[LABELS][rows])
    assert_same(meter.compute(), expected)


def test_a_frame_with_the_names_that_pandas_gives():
    expected = calsweep.evaluate(logits=LOGITS, labels=LABELS)
    assert_same(calsweep.evaluate(logits=pd.DataFrame(LOGITS), labels=LABELS), expected)


def test_a_writer_takes_a_frame(clean, run):
    with calsweep.Writer("written.parquet") as writer:
        writer.write(logits=pd.DataFrame(LOGITS), labels=LABELS)
    assert_same(run("written.parquet", FEW), clean)


def test_a_frame_that_holds_its_labels_too_is_refused():
    with pytest.raises(InputError, match="'target' may be something else"):
        calsweep.evaluate(
            logits=pd.DataFrame(LOGITS).add_prefix("z").assign(target=LABELS), labels=LABELS
        )


def test_json_that_is_keyed_by_column(clean, run):
    columns = {"logits": LOGITS.tolist(), "label": LABELS.tolist()}
    Path("lists.json").write_text(json.dumps(columns))
    pd.DataFrame(columns).to_json("pandas.json")
    for name in "lists.json", "pandas.json":
        assert_same(run(name, FEW), clean, 1e-5)


def test_a_frame_of_one_column_keeps_its_class():
    ham, labels = softmax(LOGITS, axis=1)[:, 0], np.where(LABELS, "spam", "ham")
    settings = ["data.classes=[ham,spam]", FEW]
    expected = calsweep.evaluate(
        data={"ham": ham}, labels=labels, overrides=[*settings, "data.probs=ham"]
    )
    given = {"probs": pd.DataFrame({"ham": ham}), "labels": pd.DataFrame({"y": labels})}
    assert_same(calsweep.evaluate(**given, overrides=settings), expected)


def test_a_frames_index_of_ids_finds_its_labels(clean, write):
    ids = pd.Index(np.arange(len(LABELS))[::-1], name="id")
    write("gold.parquet", id=np.arange(len(LABELS)), label=LABELS[::-1].copy())
    settings = [FEW, "data.labels_path=gold.parquet"]
    assert_same(calsweep.evaluate(pd.DataFrame(LOGITS, ids), overrides=settings), clean)


def test_pandas_objects_in_two_orders_are_refused():
    frame, labels = pd.DataFrame(LOGITS), pd.Series(LABELS)
    with pytest.raises(InputError, match="the same index in two orders"):
        calsweep.evaluate(frame, labels[::-1])
    assert_same(
        calsweep.evaluate(frame, labels.set_axis(labels.index + 9)),
        calsweep.evaluate(frame, labels),
    )
