"""What keys cost: footers in place of decoding, keys that are kept, and units within a budget."""

import collections

import numpy as np
import polars as pl
import pytest

from calsweep import InputError
from calsweep.data.keys import Role, pairs
from calsweep.data.keys.reader import KeyReader
from calsweep.engine import pipeline
from calsweep.io.read.shards import ParquetShard
from helpers import assert_same, evaluate, overconfident, stated, warnings_of

ROWS = 1200
LOGITS, LABELS = overconfident(ROWS)
SORTED, MIXED = ["val"] * 400 + ["test"] * 800, ["val", "test", "test"] * 400
GROUPS = {"row_group_size": 200}


@pytest.fixture
def decoded(monkeypatch, block_bytes, no_first_look):
    """Counts the rows that Arrow decodes of each column."""
    block_bytes(1500)
    counts, batches = collections.Counter(), ParquetShard.batches

    def counting(*given):
        for batch in batches(*given):
            counts.update(dict.fromkeys(batch.schema.names, len(batch)))
            yield batch

    monkeypatch.setattr(ParquetShard, "batches", counting)
    return counts


def test_footers_spare_the_census_and_the_split_column(decoded, write, run):
    columns = {"logits": LOGITS, "label": LABELS, "split": SORTED}
    told = run(write(options=GROUPS, **columns))
    assert decoded == {"label": ROWS}
    assert_same(told, run(write(options=GROUPS | {"write_statistics": False}, **columns)), 1e-12)
    assert decoded == {"label": 2 * ROWS, "split": ROWS}


def test_keys_are_decoded_once_if_they_fit_and_to_the_same_bits_if_not(decoded, write, run):
    rng = np.random.default_rng(0)
    more = {
        "w": rng.random(ROWS),
        "topic": rng.choice(["a", "b"], ROWS),
        "id": np.arange(ROWS) // 6 * 2 + np.equal(MIXED, "val"),
    }
    path = write(options={"row_group_size": 70}, logits=LOGITS, label=LABELS, split=MIXED, **more)
    settings = "data={weight:w,id:id}", "slices=topic", "confident_errors=0"  # those read their ids
    kept = run(path, *settings)
    assert decoded == dict.fromkeys(["label", "split", *more], ROWS)
    assert_same(run(path, *settings, "memory_gb=0"), kept, 0)
    assert min(decoded.values()) > 2 * ROWS


@pytest.mark.parametrize(
    ("odd", "settings", "evaluated"),
    [
        (-100, [], ROWS - 1),
        (2, ["data.ignore_label=2"], (LABELS != 2).sum()),
        (None, ["data.invalid=drop"], ROWS - 1),
    ],
)
def test_labels_that_footers_cannot_vouch_for_are_looked_at(odd, settings, evaluated, write, run):
    labels = [*LABELS[:700], odd, *LABELS[701:]]
    results = run(write(options=GROUPS, logits=LOGITS, label=labels), *settings)
    assert results.jobs["rows_evaluated"].item() == evaluated - (odd == 2 and LABELS[700] != 2)


def test_labels_from_one_are_refused_under_drop_though_no_footer_shows_a_fault(write, run):
    path = write(options=GROUPS, logits=LOGITS.tolist(), label=LABELS + 1)
    with pytest.raises(InputError, match=r"the labels run 1\.\."):
        run(path, "data.invalid=drop")


def test_constant_keys_take_no_array(preds, run, monkeypatch):
    seen, read = [], KeyReader.read

    def noting(*given):
        for batch, keys in read(*given):
            seen.append(keys)
            yield batch, keys

    monkeypatch.setattr(KeyReader, "read", noting)
    run(preds)
    assert seen
    assert all(keys.role is Role.EVALUATED and keys.nbytes == 4 * len(keys) for keys in seen)


@pytest.fixture
def unit_sizes(monkeypatch):
    """After a job, each slicing's units and their squared weights."""
    found, measure = [], pipeline.measure

    def noting(measurer, *more):
        found[:] = [part.sizes.unit_sizes() for part in measurer.summary.summary.slicings.values()]
        return measure(measurer, *more)

    monkeypatch.setattr(pipeline, "measure", noting)
    return found


@pytest.mark.parametrize("order", ["rising", "in runs", "shuffled", "rising twice"])
@pytest.mark.parametrize(("room", "is_plain"), [(None, False), (4000, False), (2000, True)])
def test_units_are_counted_exactly_in_any_order_and_room(
    order, room, is_plain, unit_sizes, monkeypatch, block_bytes
):
    block_bytes(6000)
    rng, numbers = np.random.default_rng(0), np.arange(ROWS)
    ids = {
        "rising": 3 * numbers,
        "in runs": np.where(numbers < 600, numbers // 7, numbers),
        "shuffled": rng.integers(-(2**63), 2**63, 300).take(rng.integers(300, size=ROWS)),
        "rising twice": numbers % 600,
    }[order]
    keys = {"id": ids, "w": rng.lognormal(size=ROWS), "topic": rng.integers(3, size=ROWS)}
    logits, largest, add = (
        np.where(numbers[:, None] % 50, LOGITS, np.nan),
        [0],
        pairs.Pairs.__iadd__,
    )

    if is_plain:
        logits, keys["w"] = LOGITS, np.ones(ROWS)

    def adding(ours, theirs):
        largest.append(add(ours, theirs).nbytes)
        return ours

    monkeypatch.setattr(pairs.Pairs, "__iadd__", adding)
    monkeypatch.setattr(pairs, "_LEAST_ROOM", room or pairs._LEAST_ROOM)
    settings = ["data={id:id,invalid:drop}", "slices=topic", "memory_gb=0"]
    settings += [] if is_plain else ["data.weight=w"]
    evaluate(*settings, logits=logits, label=LABELS, **keys)
    valid = pl.DataFrame(keys).with_columns(whole=0).filter(np.isfinite(logits[:, 0]))
    powers = [(pl.col("w") ** power).sum().alias(str(power)) for power in (2, 3)]
    for found, by in zip(unit_sizes, ["whole", "topic"], strict=True):
        units = valid.group_by(by, "id").agg(pl.sum("w"))
        expected = units.group_by(by).agg(pl.len(), *powers).sort(by)
        np.testing.assert_allclose(found.T, expected.drop(by).to_numpy(), rtol=1e-12)
    assert max(largest) <= (0 if order == "rising" else room or 20 * ROWS)


def test_units_on_both_sides_are_counted_in_little_room(monkeypatch, block_bytes):
    block_bytes(6000)
    monkeypatch.setattr(pairs, "_LEAST_ROOM", 2000)
    ids = np.random.default_rng(0).integers(900, size=ROWS)
    results = evaluate(
        "data.id=id", "memory_gb=0", logits=LOGITS, label=LABELS, split=SORTED, id=ids
    )
    assert f"rows of {len(np.intersect1d(ids[:400], ids[400:]))} units" in warnings_of(results)


def test_quantiles_of_thousands_of_rows_are_exact():
    settings = "slice_bins.age=4", "calibrators=none"
    results = evaluate(*settings, **stated(8000), age=np.arange(8000))
    assert results.metrics.filter(metric="ece", slice_by="age")["n"].to_list() == [2000] * 4
