"""Files from a loop, as `calsweep run` reads them."""

import contextlib
import errno
import json
import math
import os
import re
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import calsweep
from calsweep import InputError, Writer
from calsweep.io.storage.location import Location
from calsweep.io.storage.spool import Spool
from calsweep.stream import distributed
from calsweep.stream import writer as writer_module
from helpers import assert_same, stated, value, warnings_of
from loops import assert_near, batches, keys, predictions

LOGITS, LABELS = predictions(600, 40)
SEQUENCES = dict(zip(("logits", "labels"), predictions(2400, 40, (600, 4)), strict=True))


@pytest.fixture(autouse=True)
def _small_row_groups(monkeypatch):
    monkeypatch.setattr(writer_module, "GROUP_BYTES", 20_000)


def written(path="preds.parquet", sketch=False, **arguments):
    with Writer(path, sketch) as writer:
        for batch in batches(**arguments or {"logits": LOGITS, "labels": LABELS}):
            writer.write(**batch)
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        {
            "logits": LOGITS.half(),
            "labels": LABELS,
            "data": keys() | {"split": ["val", "test"] * 300},
        },
        {"logits": LOGITS.bfloat16(), "labels": LABELS.int()},
        {"logits": LOGITS.double().numpy(), "labels": LABELS.tolist()},
        {"probs": LOGITS.softmax(1), "labels": LABELS},
        {"logits": LOGITS[:, 0], "labels": LABELS == 0},
        stated(600),
        SEQUENCES | {"data": keys()},
    ],
)
def test_run_takes_it_with_no_settings(arguments, run):
    results = run(written(**arguments))
    assert_same(results, calsweep.evaluate(**arguments), 1e-9)
    assert sorted(os.listdir()) == ["out0", "preds.parquet"]


def test_the_layout(run):
    file = pq.ParquetFile(written(logits=LOGITS.half(), labels=LABELS))
    column = file.metadata.row_group(0).column(0)
    assert str(file.schema_arrow.field("logits").type).endswith("halffloat>[40]")
    assert (column.compression, column.has_dictionary_page) == ("UNCOMPRESSED", False)
    assert 1 < file.num_row_groups < 9
    assert json.loads(run("preds.parquet").jobs["versions"].item())["decoder"] == "pages"


def test_sketches(run):
    results = run(written(sketch=True, **SEQUENCES), "slices=position")
    assert_near(results, calsweep.evaluate(**SEQUENCES, overrides=["slices=position"]))
    assert pl.read_parquet("preds.parquet").columns == [
        "sketch",
        "label",
        "sequence_id",
        "position",
    ]
    assert results.jobs["classes"].item() == 40


def test_the_stored_format_1(run):
    """Sketches of `predictions(60, 40, (20, 3))`, which every release must read."""
    results = run(str(Path(__file__).with_name("sketches_1.parquet")), "temperatures=1.7")
    assert_near(results, calsweep.evaluate(*predictions(60, 40, (20, 3)), ["temperatures=1.7"]))


def test_sketches_and_logits_serve_each_other(run, command):
    written("sketches.parquet", True), written("logits.parquet")
    expected = run(
        "logits.parquet",
        f"split.fit_path={written('again.parquet', logits=LOGITS + 1, labels=LABELS)}",
    )
    assert_near(run("logits.parquet", "split.fit_path=sketches.parquet"), expected)
    assert_near(run("sketches.parquet", "split.fit_path=logits.parquet"), expected)
    assert command("apply", "out1", "logits.parquet", "-o", "new.parquet")[0] == 0
    status, _, err = command("apply", "out1", "sketches.parquet", "-o", "new.parquet")
    assert (status, "apply needs every class" in err) == (2, True)
    assert command("audit", "sketches.parquet", "-o", "some.parquet")[0] == 0
    assert run("some.parquet").jobs["rows_evaluated"].item() == 60

    written("sharp.parquet", logits=LOGITS * 10, labels=LABELS)
    assert "above the range" in warnings_of(run("sketches.parquet", "split.fit_path=sharp.parquet"))
    with pytest.raises(InputError, match="every class's probability"):
        run("logits.parquet", "split.fit_path=sketches.parquet", "calibrators=vector")


def test_sketches_that_cannot_be_trusted(run):
    table = pq.read_table(written(sketch=True))
    pl.read_parquet("preds.parquet").write_parquet("bare.parquet")
    newer = table.schema.metadata | {b"calsweep.sketch": b'{"version": 2}'}
    pq.write_table(table.replace_schema_metadata(newer), "newer.parquet")
    pq.write_table(table.set_column(1, "label", table["label"][::-1]), "relabelled.parquet")
    pq.write_table(table.append_column("other", table["label"]), "more.parquet")
    (
        written("mixed/a.parquet", True),
        written("mixed/b.parquet", True, logits=LOGITS[:, :30], labels=LABELS % 30),
    )
    written(
        "nan.parquet", True, logits=LOGITS.index_fill(0, torch.tensor(77), math.nan), labels=LABELS
    )
    for *arguments, words in [
        ("bare.parquet", "lacks the metadata"),
        ("bare.parquet", "data.logits=sketch", "lacks the metadata"),
        ("newer.parquet", "format version 2"),
        ("relabelled.parquet", "made with another label"),
        ("more.parquet", "data.label=other", "data.label does not apply"),
        ("mixed", "sketches of 30 classes"),
        ("nan.parquet", "row 77 .* held NaN"),
    ]:
        with pytest.raises(InputError, match=words):
            run(*arguments)


def test_sequences_of_different_files_are_different_units(run):
    for name, half in ("a", slice(300)), ("b", slice(300, None)):
        written(f"parts/{name}.parquet", **{key: values[half] for key, values in SEQUENCES.items()})
        written(f"models/model={name}/0.parquet", **SEQUENCES)
    assert_same(run("parts"), calsweep.evaluate(**SEQUENCES), 1e-9)
    paired = run("models", "data.by=model", "compare.baseline=a").comparisons.filter(
        compared="model"
    )
    assert (set(paired["n"]), paired["value"].abs().max() < 1e-9) == ({2400}, True)


def test_whole_or_not_at_all():
    before = Path(written()).read_bytes()

    def interrupted():
        with Writer("preds.parquet") as writer:
            for _ in range(5):
                writer.write(LOGITS, LABELS)
            assert Path("preds.parquet").read_bytes() == before
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with pytest.raises(InputError, match="no rows were written"):
        Writer("preds.parquet").close()
    assert (os.listdir(), Path("preds.parquet").read_bytes()) == (["preds.parquet"], before)


def test_a_refused_batch_is_left_out(run):
    with Writer("preds.parquet") as writer:
        writer.write(LOGITS, LABELS, data={"w": 1})
        for arguments, words in [
            ({"logits": LOGITS[:, :5]}, "5 classes"),
            ({"data": {}}, "the columns"),
            ({"data": {"w": 0.5}}, "'w' as double, but the file has it as int64"),
            ({"labels": LABELS[1:]}, "number of rows"),
        ]:
            with pytest.raises(InputError, match=words):
                writer.write(**{"logits": LOGITS, "labels": LABELS, "data": {"w": 1}} | arguments)
    with pytest.raises(InputError, match="is closed"):
        writer.write(LOGITS, LABELS)
    assert value(run("preds.parquet")) == pytest.approx(value(calsweep.evaluate(LOGITS, LABELS)))


def test_other_refusals():
    os.mkdir("folder")
    for path, words in (
        ("folder", "is a folder"),
        ("new/", "a folder"),
        ("preds.csv", "Name it .parquet"),
    ):
        with pytest.raises(InputError, match=words):
            Writer(path)
    for arguments in {"probs": LOGITS.softmax(1), "labels": LABELS}, {"logits": LOGITS}:
        with pytest.raises(InputError, match="To keep sketches"):
            written(sketch=True, **arguments)


@pytest.mark.parametrize("sketch", [False, True])
def test_from_a_gpu(gpu, sketch, run):
    written(sketch=sketch, logits=LOGITS[:99].to("cuda"), labels=LABELS[:99].to("cuda"))
    expected = calsweep.evaluate(LOGITS[:99], LABELS[:99], ["device=cpu"])
    assert_near(run("preds.parquet", "device=cpu"), expected)


def test_the_advice_on_several_labels_works():
    labels = torch.randint(2, (50, 3), generator=torch.Generator().manual_seed(0))
    logits = 2.0 * labels - 1
    with calsweep.Writer("several.parquet") as writer:
        with pytest.raises(InputError, match=r"data=\{'labels': \.\.\.\}"):
            writer.write(logits, labels)
        writer.write(logits, data={"labels": labels})
    settings = ["data.multilabel=true", "data.label=labels", "calibrators=none"]
    assert calsweep.run("several.parquet", "out", settings).to_dict()["accuracy"] == 1


def test_what_would_fail_at_close_is_refused_or_stored(run):
    hashes = np.arange(600, dtype=np.uint64) // 2 + 2**63
    with Writer("preds.parquet") as writer:
        for column in pa.array([(1, 2, 3)] * 600, pa.month_day_nano_interval()), [{}] * 600:
            with pytest.raises(InputError, match="'h' cannot be stored in Parquet"):
                writer.write(LOGITS, LABELS, data={"h": column})
        writer.write(LOGITS, LABELS, data={"h": hashes})
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
    os.chdir("..")
    assert pl.read_parquet("preds.parquet")["h"].to_list() == hashes.tolist()
    expected = calsweep.evaluate(LOGITS, LABELS, ["data.id=h"], data={"h": hashes})
    assert_same(run("preds.parquet", "data.id=h"), expected, 1e-9)


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_it_has_nothing_in_the_folder_until_it_is_closed(has_unnamed_files, monkeypatch):
    """So a killed process leaves nothing, and no run takes its file for an abandoned one."""
    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # as old kernels see it
    written("folder/a.parquet")
    with Writer("folder/b.parquet") as writer:
        for _ in range(3):
            writer.write(LOGITS, LABELS)
        assert os.listdir("folder") == ["a.parquet"]
    assert len(pl.read_parquet("folder")) == 2400
    assert os.stat("folder/b.parquet").st_mode == os.stat(Path("new").touch() or "new").st_mode


def kept_rows(error):
    rows, path = re.search(r"The ([\d,]+) rows so far are in (\S+)\.$", str(error.value)).groups()
    assert len(pl.read_parquet(path)) == int(rows.replace(",", ""))
    return path


def test_rows_are_kept_if_the_file_cannot_appear(run):
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    os.mkdir("preds.parquet")
    with pytest.raises(OSError, match=r"preds\.parquet cannot be finished") as error:
        writer.close()
    assert_same(run(kept_rows(error)), calsweep.evaluate(LOGITS, LABELS), 1e-9)
    with pytest.raises(OSError, match="so far are in"):
        writer.close()


@pytest.fixture
def full_disk(monkeypatch):
    """Gives a list. While that is not empty, a spool can write nothing."""
    is_full, pwrite = [], os.pwrite

    def refusing(*arguments):
        if is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", refusing)
    return is_full


def test_rows_are_kept_if_the_disk_fills(full_disk):
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    full_disk.append(True)
    with pytest.raises(OSError, match="No space left") as error, writer:
        writer.write(LOGITS, LABELS)
    assert len(pl.read_parquet(kept_rows(error))) == 1200
    assert not Path("preds.parquet").exists()


def test_it_holds_rows_that_can_be_saved_nowhere(full_disk, monkeypatch):
    full_disk.append(True)
    with monkeypatch.context() as patch:
        patch.setattr(Location, "create", lambda _: os.pwrite())
        words = r"holds the 600 rows so far.*call close\(\) again"
        with pytest.raises(OSError, match=words), Writer("preds.parquet") as writer:
            writer.write(LOGITS, LABELS)
    full_disk.clear()
    writer.close()
    assert (os.listdir(), len(pl.read_parquet("preds.parquet"))) == (["preds.parquet"], 600)


@contextlib.contextmanager
def signal_within(monkeypatch, owner, name, handler):
    """Send the main thread a signal, once, as that function is called."""
    function = getattr(owner, name)

    def signalling(*arguments):
        monkeypatch.setattr(owner, name, function)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.05)
        return function(*arguments)

    monkeypatch.setattr(owner, name, signalling)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(("within", "rows"), [("_require_storable", 600), ("_row_group", 1200)])
def test_a_signals_handler_may_close_it(within, rows, monkeypatch):
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    refused = (
        pytest.raises(InputError, match="is closed") if rows == 600 else contextlib.nullcontext()
    )
    with signal_within(monkeypatch, writer_module, within, lambda *_: writer.close()), refused:
        writer.write(LOGITS, LABELS)
    assert len(pl.read_parquet("preds.parquet")) == rows


def test_an_interrupt_waits_for_close(monkeypatch):
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    interrupt = signal_within(monkeypatch, Spool, "save", signal.default_int_handler)
    with interrupt, pytest.raises(KeyboardInterrupt):
        writer.close()
    assert len(pl.read_parquet("preds.parquet")) == 600


def test_a_forked_child_leaves_the_file_alone(monkeypatch):
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(InputError, match="before a fork"), writer:
            writer.write(LOGITS, LABELS)
        writer._parts._spool.write(b"a footer")
    writer.write(LOGITS, LABELS)
    writer.close()
    assert pl.read_parquet("preds.parquet")["label"].to_list() == 2 * LABELS.tolist()


def test_one_that_is_never_closed_warns():
    writer = Writer("preds.parquet")
    writer.write(LOGITS, LABELS)
    with pytest.warns(RuntimeWarning, match="never closed"):
        del writer


def test_ranks_that_are_restarted_name_another_run(monkeypatch):
    store, names = dist.HashStore(), []
    for rank in 0, 1, 1, 0:  # each a new process
        group = mock.Mock(rank=lambda rank=rank: rank, get_group_store=lambda: store)
        monkeypatch.setattr(distributed, "world", lambda group=group: group)
        names.append(distributed.name_of_run("preds"))
    assert names[0] == names[1] != names[2] == names[3]
