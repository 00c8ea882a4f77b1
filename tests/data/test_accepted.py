"""Every form of the same predictions gives the same results."""

import decimal
import uuid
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
import reference
from helpers import as_table, assert_same, evaluate, overconfident, value, vectors, warnings_of

LOGITS, LABELS = overconfident(240, 12)
NAMES = np.array([*"zyxwvutsrqpo"])
CLASSES = f"data.classes=[{','.join(NAMES)}]"


@pytest.fixture(scope="module")
def expected():
    return calsweep.evaluate(LOGITS, LABELS)


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(vectors(LOGITS), id="fixed"),
        pytest.param(pa.array(list(LOGITS), pa.list_(pa.float32())), id="list"),
        pytest.param(pa.array(list(LOGITS), pa.large_list(pa.float32())), id="large_list"),
        pytest.param(pa.FixedShapeTensorArray.from_numpy_ndarray(LOGITS), id="tensor"),
        pytest.param(pa.FixedShapeTensorArray.from_numpy_ndarray(LOGITS[:, None].copy()), id="1×K"),
    ],
)
def test_vector_types(column, write, run, expected):
    nested = [{"a": 1, "b": [1, 2]}] * len(LABELS)
    assert_same(run(write(other=nested, logits=column, label=LABELS)), expected)
    assert_same(evaluate(logits=pa.chunked_array([column[:7], column[7:]]), label=LABELS), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int16])
def test_number_types(dtype, write, run):
    logits = LOGITS.astype(dtype)
    results = run(write(logits=logits, label=LABELS))
    assert value(results, "nll") == pytest.approx(
        reference.scores(logits, LABELS)["nll"].mean(), abs=1e-6
    )


def test_one_column_a_class(write, run, expected):
    columns = {f"logit_{index}": LOGITS[:, index] for index in sorted(range(12), key=str)}
    path = write(label=LABELS, **columns)
    assert_same(run(path, "data.logits=logit_*"), expected)
    assert_same(run(path, f"data.logits=[{','.join(f'logit_{k}' for k in range(12))}]"), expected)


def test_columns_named_after_their_classes(write, run, expected):
    columns = {f"logit_{name}": LOGITS[:, index] for index, name in enumerate(NAMES)}
    assert_same(run(write(label=NAMES[LABELS], **columns), "data.logits=logit_*"), expected)
    assert_same(run(write(label=LABELS, **columns), "data.logits=logit_*"), expected)
    shuffled = write(label=NAMES[LABELS], **dict(sorted(columns.items())))
    assert_same(run(shuffled, "data.logits=logit_*", CLASSES), expected)


@pytest.mark.parametrize(
    ("labels", "overrides"),
    [
        *[
            pytest.param(LABELS.astype(kind), [], id=kind)
            for kind in ("i1", "u1", "i2", "u4", "u8", "f2", "f4", "f8")
        ],
        pytest.param(pa.array(LABELS).dictionary_encode(), [], id="coded numbers"),
        pytest.param(LABELS.astype(str), [], id="numbers as text"),
        pytest.param([decimal.Decimal(int(label)) for label in LABELS], [], id="decimals"),
        pytest.param(NAMES[LABELS], [CLASSES], id="text"),
        pytest.param(pa.array(NAMES[LABELS], pa.large_string()), [CLASSES], id="large text"),
        pytest.param(pa.array(NAMES[LABELS]).dictionary_encode(), [CLASSES], id="coded text"),
        pytest.param(LABELS + 1.0, [f"data.classes={list(range(1, 13))}"], id="from 1"),
    ],
)
def test_label_types(labels, overrides, write, run, expected):
    assert_same(
        run(write(logits=LOGITS, label=labels, options={"row_group_size": 50}), *overrides),
        expected,
    )
    assert_same(evaluate(*overrides, logits=LOGITS, label=labels), expected)


@pytest.mark.parametrize(
    ("labels", "overrides"),
    [
        ([True, False, True], []),
        (["TRUE", "false", "1"], []),
        (["True", "False", "True"], ["data.classes=[False,True]"]),
        (["yes", "no", "yes"], ["data.classes=[false,true]"]),
        ([1, -1, 1], ["data.classes=[-1,1]"]),
        ([False, True, False], ["data.classes=[true,false]"]),
        (["spam", "ham", "spam"], ["data.classes=[ham,spam]"]),
    ],
)
def test_binary_labels(labels, overrides):
    assert value(
        evaluate(*overrides, probs=[0.9, 0.2, 0.4], label=labels), "brier"
    ) == pytest.approx(0.41 / 3)


@pytest.mark.parametrize(
    ("labels", "override"),
    [
        ([0, 1, 255], "255"),
        ([0.0, 1.0, -100.0], "-100"),
        (["0.0", "1.0", "-100.0"], "-100"),
        (["0", "1", "skip"], "skip"),
        (np.uint8([0, 1, 9]), "9"),
    ],
)
def test_ignored_labels(labels, override):
    results = evaluate(f"data.ignore_label={override}", probs=[0.2, 0.8, np.nan], label=labels)
    assert results.jobs.select("rows_evaluated", "rows_ignored").row(0) == (2, 1)


@pytest.mark.parametrize(
    ("prediction", "label"),
    [
        (["cat", "dog", "eel"], ["cat", "cat", "eel"]),
        ([1.0, 2.0, 3.0], [1, 1, 3]),
        ([True, False, True], [1, 1, 1]),
        ([-0.0, 1.0, 1e10], [0, 2, 10**10]),
        ([1, 2, 3], [decimal.Decimal(text) for text in ("1.0", "1.0", "3.0")]),
    ],
)
def test_confidence_with_a_prediction(prediction, label):
    results = evaluate(
        "data.prediction=guess", confidence=[0.9, 0.6, 0.3], guess=prediction, label=label
    )
    assert_same(results, evaluate(confidence=[0.9, 0.6, 0.3], correct=[1.0, 0.0, 1.0]))
    assert results.jobs.select("input_kind", "target", "classes").row(0) == (
        "confidence",
        "top",
        None,
    )


def test_decimals_lie_on_edges_too():
    stated = [decimal.Decimal(percent) / 100 for percent in range(1, 101)]
    assert (
        evaluate("binning.bins=100", "calibrators=none", confidence=stated, correct=[1] * 100)
        .bins["n"]
        .to_list()
        == [1] * 100
    )


@pytest.mark.parametrize(
    "options",
    [
        *[{"compression": codec} for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd")],
        {"use_dictionary": False, "use_byte_stream_split": True},
        {"data_page_version": "2.0", "write_page_checksum": True, "data_page_size": 100},
        {"store_schema": False, "use_compliant_nested_type": False},
    ],
    ids=str,
)
def test_encodings(options, write, run, expected):
    assert_same(run(write(logits=LOGITS, label=LABELS, options=options)), expected)


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_writers(writer, run):
    subject = np.array(["law", "art", None])[np.arange(240) % 3]
    split = np.array(["val", "test"])[np.arange(240) // 120]
    table = as_table({"logits": LOGITS, "label": LABELS, "subject": subject, "split": split})
    if writer == "pandas":
        frame = table.to_pandas().astype({"subject": "category", "label": "category"})
        frame.set_index(pd.Index(np.arange(240) * 2)).to_parquet("file.parquet")
    elif writer == "polars":
        kinds = {"subject": pl.Categorical, "split": pl.Enum(["test", "val", "train"])}
        frame = pl.DataFrame(table).cast(kinds)
        frame.write_parquet("file.parquet")
    else:
        frame = table
        duckdb.from_arrow(table).write_parquet("file.parquet")
    expected = calsweep.evaluate(data=table, overrides=["slices=subject"])
    assert_same(run("file.parquet", "slices=subject"), expected)
    assert_same(calsweep.evaluate(data=frame, overrides=["slices=subject"]), expected)


def test_empty_row_groups_and_shards_and_markers(write, run, expected):
    table = as_table({"logits": LOGITS, "label": LABELS})
    write("shards/part-10.parquet", logits=list(LOGITS[100:]), label=LABELS[100:].astype(np.int8))
    write("shards/part-1.parquet", logits=[], label=[])
    with pq.ParquetWriter("shards/part-2", table.schema) as writer:
        for part in table[:0], table[:40], table[:0], table[40:100], table[:0]:
            writer.write_table(part)
    for name in "_SUCCESS", ".part-1.parquet.crc", "part-1.parquet.crc":
        Path("shards", name).write_bytes(b"crc")
    results = run("shards")
    assert_same(results, expected)
    assert not warnings_of(results)

    Path("shards/extra.csv").write_text("logits,label")
    with pytest.raises(calsweep.InputError, match=r"extra\.csv looks like a shard"):
        run("shards")


def test_hive_partitions(write, run):
    for index, (step, split) in enumerate([(5, "val"), (5, "test"), (10, "val"), (10, "test")]):
        subject = ["a%2Fb", "__HIVE_DEFAULT_PARTITION__"][step == 10]
        rows = slice(60 * index, 60 * index + 60)
        write(
            f"lake/step={step}/split={split}/subject={subject}/0.parquet",
            logits=LOGITS[rows],
            label=LABELS[rows],
        )
    results = run("lake", "data.by=step", "slices=subject")
    assert results.metrics.select("step", "slice").unique().sort("step", "slice").rows() == [
        (5, "a/b"),
        (5, "all"),
        (10, None),
        (10, "all"),
    ]
    assert value(results, "temperature", step=10) == pytest.approx(
        reference.temperature(LOGITS[120:180], LABELS[120:180]), rel=1e-5
    )


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([0, 1], pa.date32()),
        pa.array([0, 1], pa.timestamp("ms", "UTC")),
        pa.array([0.5, float("nan")]),
        pa.array(np.float16([0.5, 1])),
        pa.array([b"\xff", b"a"]),
        pa.array([uuid.UUID(int=index).bytes for index in (255, 1)], pa.uuid()),
        pa.array([True, None]),
        pa.array([b"a", b"b"], pa.binary_view()),
        pytest.param(
            pa.array([decimal.Decimal("0.5"), None], pa.decimal32(3, 1)),
            marks=pytest.mark.skipif(pa.__version__ < "22", reason="pyarrow 21 cannot write it"),
        ),
        pa.array([2**64 - 1, 0], pa.uint64()),
    ],
    ids=lambda keys: str(keys.type),
)
def test_key_types(keys, write, run):
    other = pa.concat_arrays([keys[:1]] * 240)
    path = write(
        logits=LOGITS,
        label=LABELS,
        key=pa.concat_arrays([keys] * 120),
        same=other,
        row=np.arange(240),
        none=[None] * 240,
    )
    results = run(path, "data.by=key", "slices=[key,none]", "data.id=[same,row]")
    assert results.metrics.filter(metric="ece", calibrator="none")["n"].to_list() == [120] * 6
    assert results.metrics["key"].n_unique() == 2


@pytest.mark.slow
def test_a_vocabulary(write, run):
    logits, labels = overconfident(12, 256_000, dtype=np.float16)
    results = run(write(logits=logits, label=labels))
    assert value(results, "nll") == pytest.approx(
        reference.scores(logits, labels)["nll"].mean(), rel=1e-6
    )
    assert value(results, "temperature") == pytest.approx(
        reference.temperature(logits, labels), rel=1e-5
    )
    probs = torch.from_numpy(logits).float().mul(0.5).softmax(1).half()
    assert value(calsweep.evaluate(probs=probs, labels=labels), "confidence") == pytest.approx(
        probs.amax(1).double().mean()
    )


def test_one_long_row_among_short_ones():
    rows = [[1.0, 2.0]] * 3000 + [[1.0] + [-200.0] * 9999] + [[1.0, 2.0]] * 3000
    results = evaluate(logits=rows, label=[0, 0, 1] * 2000 + [0])
    assert results.jobs.select("classes", "rows_evaluated").row(0) == (10_000, 6001)


def test_arrays_in_memory(expected):
    frozen = LOGITS.copy()
    frozen.flags.writeable = False
    tensor = torch.from_numpy(LOGITS.copy()).requires_grad_()
    for logits in (
        frozen,
        np.asfortranarray(LOGITS),
        LOGITS.astype(">f4"),
        tensor,
        pl.Series(LOGITS),
    ):
        assert_same(calsweep.evaluate(logits=logits, labels=LABELS), expected)
    for labels in (
        torch.from_numpy(LABELS),
        list(LABELS),
        torch.tensor(LABELS).float(),
        pd.Series(LABELS),
    ):
        assert_same(calsweep.evaluate(logits=LOGITS, labels=labels), expected)
    rounded = tensor.bfloat16()
    assert_same(calsweep.evaluate(rounded, LABELS), calsweep.evaluate(rounded.float(), LABELS))
    assert (tensor.detach().numpy() == LOGITS).all()


def test_arrays_beside_a_table():
    table = pl.DataFrame({"w": np.arange(240.0), "logits": 0.0, "probs": 0.5})
    results = calsweep.evaluate(LOGITS, LABELS, ["data.weight=w"], data=table)
    assert_same(results, evaluate("data.weight=w", logits=LOGITS, label=LABELS, w=np.arange(240)))
    assert results.path is None
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "pattern", ["z{}", "logit_{}_of_12", "logit-{}", "{}", "c{:03}", "p_{}_{name}"]
)
def test_numbered_columns_go_by_their_numbers(pattern, expected):
    columns = {pattern.format(k, name=NAMES[k]): LOGITS[:, k] for k in sorted(range(12), key=str)}
    assert_same(evaluate("data.logits='*[!l]'", **columns | {"label": LABELS}), expected)


@pytest.mark.parametrize(
    ("names", "labels", "overrides"),
    [
        (["true", "false"], [True, False, False], []),
        (["0.25", "0.5"], [0, 1, 1], []),
        (["-1", "1"], [-1, 1, 1], ["data.classes=[-1,1]"]),
        (["1", "2"], [0, 1, 1], []),
        (["1", "2"], [1, 2, 2], ["data.classes=[2,1]"]),
    ],
)
def test_columns_are_matched_with_their_labels(names, labels, overrides):
    columns = {f"p_{names[0]}": [0.9, 0.2, 0.4], f"p_{names[1]}": [0.1, 0.8, 0.6]}
    assert value(evaluate("data.probs=p_*", *overrides, label=labels, **columns), "accuracy") == 1


@pytest.mark.parametrize(
    "probs",
    [[0.33, 0.33, 0.33], [0.334, 0.334, 0.333], torch.tensor([1 / 3] * 3).bfloat16().tolist()],
)
def test_sums_that_rounding_explains(probs):
    assert value(evaluate(probs=[probs], label=[0]), "confidence") == probs[0]


def test_normalize_leaves_whole_rows_on_their_edges():
    columns = {"probs": [[0.7, 0.2, 0.1], [0.65, 0.25, 0.1]], "label": [0, 1]}
    assert value(evaluate("binning.bins=10", "data.normalize=true", **columns)) == pytest.approx(
        0.175
    )


def test_a_folder_counts_each_shard_once(write, expected):
    write("shards/v1/part.parquet", logits=LOGITS, label=LABELS)
    Path("shards/README.md").write_text("Predictions of the first model.")
    Path("shards/latest").symlink_to("v1")
    Path("shards/v1/up").symlink_to("..")
    for _ in range(2):
        results = calsweep.run("shards", "shards/results")
        assert_same(results, expected)
        assert not warnings_of(results)


def test_partitions_may_differ_in_their_classes(write, run):
    write("lake/task=a/0.parquet", logits=[[1.0, 0.0]] * 4, label=[0, 1] * 2)
    write("lake/task=b/0.parquet", logits=[[1.0, 0.0, 0.0]] * 4, label=[0, 2] * 2)
    assert run("lake").jobs.select("classes", "rows_evaluated").row(0) == (3, 8)


def test_inside_an_evaluation_loop(expected, block_bytes, threads):
    block_bytes(2000)
    threads(3)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            logits, labels = torch.tensor(LOGITS), torch.tensor(LABELS)
            with torch.device("meta"):
                results = calsweep.evaluate(logits, labels)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(results, expected)
