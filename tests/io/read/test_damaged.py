"""Files that are ambiguous, cut, garbled or wrongly typed are refused, or read rightly."""

import contextlib
import gzip
import io
import json
import pickle
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import calsweep
from calsweep import InputError
from calsweep.config.compose import compose_one
from calsweep.core import limits
from calsweep.io.read.files import FileSource
from calsweep.io.read.formats import text
from helpers import value

HEAD, ROW = "confidence,correct,note\n", "0.5,1,a\n"
LINE = '{"confidence": 0.5, "correct": 1}\n'


def archive(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def saved(save, content):
    save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def outcome(name, content, *overrides):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return calsweep.run(name, "out", ["sweep=quick", "resume=false", *overrides])


REFUSED = [
    ("a.csv", HEAD + ROW * 300 + "0,5,1,a\n", "line 302: .* has 4 cells.* needs quotes"),
    ("a.csv", HEAD + ROW + "0.5", "line 3: .* has 1 cell.* cut off"),
    ("a.csv", HEAD + ROW * 300 + "high,1,a\n", "'confidence', row 300 .* 'high' is not a number"),
    ("a.csv", HEAD + ROW + ",,b\n", "row 1 .*null"),
    ("a.csv", HEAD + '0.5,1,"a\n' + ROW * 3, "line 2: a quote is never closed"),
    ("a.csv", HEAD + '0.5,1,"a\n' + ROW + '0.5,1,"b\n', "line 2: a quote opens a cell"),
    ("a.csv", "logits;label\n1,234;1\n2;0\n", "'1,234' may be a decimal one"),
    ("a.csv", "logits;label\n0,5;1\n1.234;0\n", "'1.234' may be a decimal one"),
    ("a.csv", "logits;label\n1.500;1\n500;0\n", "'1.500' may be a decimal one"),
    ("a.csv", "logits,label\n[0.1 ... 0.2],1\n", "shortened when it was printed"),
    ("a.csv", 'logits,label\n"[0,1 0,9]",1\n', "not a number, or a flat list"),
    ("a.csv", 'logits,label\n"[[1, 2], [3, 4]]",1\n', "not a number, or a flat list"),
    ("a.csv", "logits,label\n" + "1,1\n" * 500 + "[1 2],1\n" * 500, "list"),
    ("a.csv", "Confidence,CONFIDENCE,correct\n1,1,1\n", "could each be 'confidence'"),
    ("a.csv", "confidence,confidence,correct\n1,1,1\n", "two columns are named"),
    ("a.csv", "0.5,1\n0.7,0\n", "it has no header"),
    ("a.csv", HEAD + "85,1,a\n", "Set data.scale"),
    ("a.csv", HEAD, "there are no rows"),
    ("a.csv", "", "there are no rows"),
    ("a.csv", HEAD.encode() + "1,1,é\n".encode() + b"1,1,\xe9\n", "neither UTF-8 nor"),
    ("a.csv", (HEAD + "1,1,é\n" + ROW * 300).encode() + b"1,1,\xe9\n", "line 303: .* neither"),
    ("a.csv", (HEAD + "1,1,é\n" + ROW * 300).encode("cp1252") + "1,1,é".encode(), "line 303: "),
    ("a.csv", HEAD + ROW * 300 + "\0" * 50, "line 302: this is not text"),
    ("a.csv", HEAD + ROW * 300 + "1\n" + ROW * 50 + '1,1,"a\n', "line 302: '1' has 1 cell"),
    ("a.csv", (HEAD + ROW * 300 + "1\n").replace("\n", "\r"), "line 302: '1' has 1"),
    ("a.csv", bytes(range(256)), "not text|cannot be read"),
    ("a.csv.gz", gzip.compress((HEAD + ROW * 99).encode())[:-12], "cannot be read as CSV"),
    ("a.jsonl", LINE * 300 + LINE[:20], "line 301: this is not JSON"),
    ("a.json", f"[{LINE},\n{LINE}", "line 4: this is not JSON"),
    ("a.jsonl", "[0.5, 1]\n" * 2, "line 1: this is no JSON object"),
    ("a.jsonl", LINE + "[" * 1_000_000, "line 2: it nests beyond"),
    ("a.jsonl", LINE.replace("0.5", '{"a": 1}'), "is an object"),
    ("a.jsonl", LINE.replace("0.5", "NaN"), "holds NaN"),
    ("a.jsonl", '{"other": 1}\n' * 2, "The columns are 'other'. Name"),
    ("a.npz", archive(logits=np.array([{}], object), label=[0]), "pickles, which are never read"),
    ("a.npz", archive(logits=np.ones((3, 2)), label=[0]), "differ in length"),
    ("a.npz", archive(logits=np.ones((1, 2, 2)), label=[0]), "has the shape"),
    ("a.npz", pickle.dumps([1]), "cannot be read as a NumPy archive"),
    ("a.pkl", pickle.dumps([1]), "a pickle, which could run code"),
    ("a.pt", pickle.dumps([1]), "only tensors are ever loaded"),
    ("a.npy", pickle.dumps([1]), "cannot be read as a NumPy array"),
    ("a.safetensors", HEAD, "cannot be read as safetensors"),
    ("a.xlsx", "PK", "cannot be read as a workbook"),
    ("a.xls", "PK", "a workbook that is not .xlsx"),
    ("a.RData", gzip.compress(b"RDX3"), "a data file of R. Save its table with write.csv"),
    ("a.arrow", HEAD, "cannot be read as Arrow IPC"),
]


@pytest.mark.parametrize(("name", "content", "words"), REFUSED, ids=[each[2] for each in REFUSED])
def test_refused_with_the_cause(name, content, words, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 250 if len(content) < 10_000 else text.BLOCK_BYTES)
    with pytest.raises(InputError, match=f"^{name}.*({words})"):
        outcome(name, content)


def test_a_percentage_on_another_scale_is_refused():
    with pytest.raises(InputError, match=r"needs no data\.scale"):
        outcome("a.csv", HEAD + "85%,1,a\n", "data.scale=[0,1]")


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv.gz", ""), ("a.csv.gz", HEAD + ROW * 99), ("a.jsonl.gz", LINE * 200)]
)
def test_an_endless_line_is_refused_before_its_end(name, start):
    """The damage at its end is never reached."""
    content = gzip.compress(start.encode()) + gzip.compress(b"x" * limits.LINE_BYTES, 1) * 2
    with pytest.raises(InputError, match="over the limit of 64 MB"):
        outcome(name, content + b"damage")


LEAVE_EARLY = """
from calsweep import InputError
from calsweep.io import storage
from calsweep.io.read.formats import FORMATS, text
from calsweep.io.read.formats.parsed_file import ParsedFile
from calsweep.io.read.uses import ColumnUses

text.BLOCK_BYTES = 100_000
uses = ColumnUses({"confidence": "prediction"}, None, False)
tables = ParsedFile(storage.locate("a.csv.gz"), FORMATS[".csv"], uses, 0).tables(["confidence"])
next(tables)
ParsedFile(storage.locate("uneven.csv.gz"), FORMATS[".csv"], uses, 0)
"""


def test_python_exits_cleanly_while_rows_are_read_ahead():
    Path("a.csv.gz").write_bytes(gzip.compress((HEAD + ROW * 1_000_000).encode()))
    Path("uneven.csv.gz").write_bytes(gzip.compress((HEAD + "1\n" + ROW * 1_000_000).encode()))
    done = subprocess.run([sys.executable, "-c", LEAVE_EARLY], capture_output=True, timeout=120)
    assert done.returncode == 1
    assert b"line 2: '1' has 1 cell" in done.stderr.splitlines()[-1]


FRAME = pl.DataFrame({"note": ['a,"b'] * 8, "probs": [[0.25, 0.75]] * 8, "label": [1, 0] * 4})
TENSORS = {"probs": torch.tensor([[0.25, 0.75]] * 8), "label": torch.tensor([1, 0] * 4)}
WHOLE = {
    "a.csv": FRAME.to_pandas().to_csv().encode(),
    "a.csv.gz": gzip.compress(FRAME.to_pandas().to_csv().encode()),
    "utf16.csv": FRAME.to_pandas().to_csv().encode("utf-16"),
    "a.jsonl": FRAME.write_ndjson().encode(),
    "a.arrow": FRAME.write_ipc(None).getvalue(),
    "a.arrows": FRAME.write_ipc_stream(None, compression="zstd").getvalue(),
    "a.npz": archive(probs=np.tile([0.25, 0.75], (8, 1)), label=[1, 0] * 4),
    "a.pt": saved(torch.save, TENSORS),
    "a.safetensors": safetensors.torch.save(TENSORS),
    "a.xlsx": saved(pl.DataFrame.write_excel, FRAME),
}
CONFIG = compose_one([])


def rows_of(name, content):
    """None if it is refused."""
    Path(name).write_bytes(content)
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
        source = FileSource(name, CONFIG, all_columns=True)
        if {"probs", "label"} <= set(source.names):
            table = pa.concat_tables(source.tables(["label"], ["probs"], 1 << 20))
            return pl.from_arrow(table).select("probs", "label").rows()
    return None


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_cut_anywhere_is_refused_or_gives_its_first_rows(name):
    expected = rows_of(name, WHOLE[name])
    assert expected == FRAME.drop("note").rows()
    for size in range(0, len(WHOLE[name]), 3):
        if found := rows_of(name, WHOLE[name][:size]):
            *before, (probs, label) = found  # a null label is refused later
            assert [*before, probs] == [*expected[: len(before)], [0.25, 0.75]]
            assert label in (None, expected[len(before)][1])


@pytest.mark.parametrize("name", WHOLE)
def test_a_garbled_file_gives_an_input_error_or_a_result(name):
    rng, refused = random.Random(name), []
    assert value(outcome(name, WHOLE[name]), "accuracy") == 0.5
    for _ in range(40):
        content = bytearray(WHOLE[name])
        for place in rng.sample(range(len(content) - 3), rng.randint(1, 3)):
            content[place : place + 1] = rng.randbytes(rng.randint(0, 2))
        try:
            accuracy = value(outcome(name, bytes(content)), "accuracy")
        except InputError as error:
            refused.append(str(error))
        else:
            has_checksum = name.endswith((".gz", ".npz"))
            assert accuracy == 0.5 if has_checksum else 0 <= accuracy <= 1
    assert refused
    assert [message for message in refused if not message.startswith(name)] == []


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01.,%[] eNA", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.sampled_from(["logits", "confidence"]), VALUES, VALUES, st.booleans())
def test_a_wrongly_typed_row_is_refused_or_counted(role, prediction, label, drops):
    good = {role: [0, 1] if role == "logits" else 0.5, "label": 1, "correct": 1}
    invalid = f"data.invalid={'drop' if drops else 'error'}"

    def job_with(row):
        content = "\n".join(map(json.dumps, [good, row, good]))
        return outcome("a.jsonl", content, invalid).jobs.row(0, named=True)

    assert job_with(good)["rows_evaluated"] == 3
    try:
        job = job_with({role: prediction, "label": label, "correct": label})
    except InputError as error:
        refusal = str(error)
    else:
        refusal = None
        assert job["rows_evaluated"] + job["rows_dropped"] + job["rows_ignored"] == 3
        assert job["rows_evaluated"] >= 2
    assert refusal is None or re.search(r"row 1 |the labels run 1|data.target|near row", refusal)


def test_a_footer_that_counts_no_rows_leaves_it_to_the_row_groups(write):
    content = Path(write(confidence=[0.5] * 60, correct=[True, False, False] * 20)).read_bytes()
    # In Thrift: the footer's count of 60, and then its list of row groups.
    content = content.replace(b"\x16\x78\x19", b"\x16\x00\x19", 1)
    assert pq.read_metadata(io.BytesIO(content)).num_rows == 0
    assert value(outcome("a.parquet", content), "accuracy") == pytest.approx(1 / 3)
