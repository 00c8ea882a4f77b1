"""How the data is cut up, cached and shared among threads changes no result."""

import collections
import threading

import numpy as np
import pytest
import torch

import calsweep
from calsweep.read.feed import Feed
from calsweep.read.source import Block, Piece
from calsweep.read.stream import Stream
from helpers import BASIC_METRICS, as_table, assert_same, overconfident

SWEEP = [
    BASIC_METRICS,
    "binning.scheme=[width,mass]",
    "temperatures=3",
    "data.by=model",
    "slices=topic",
    "data.weight=w",
]


@pytest.mark.parametrize("classes", [4, 70])
@pytest.mark.parametrize(
    "extra", [[], ["split.column=null", "data.id=unit"], ["bootstrap.buckets=null"]], ids=str
)
def test_batches_row_groups_threads_and_cache(classes, extra, write, run, block_bytes, threads):
    rng = np.random.default_rng(0)
    logits, label = overconfident(3000, classes)
    keys = {
        name: rng.choice(values, 3000)
        for name, values in {
            "model": ["a", "b"],
            "topic": ["x", "y"],
            "split": ["val", "test"],
        }.items()
    }
    columns = {
        "logits": logits,
        "label": label,
        "w": rng.random(3000),
        "unit": rng.integers(500, size=3000),
        **keys,
    }
    expected = calsweep.evaluate(data=as_table(columns), overrides=[*SWEEP, *extra])
    for size, group_rows, count, memory in (
        (3000, 3000, 3, 0),
        (50_000, 77, 4, 2e-5),
        (7000, 1000, 1, "auto"),
    ):
        block_bytes(size)
        threads(count)
        path = write(options={"row_group_size": group_rows}, **columns)
        assert_same(run(path, *SWEEP, *extra, f"memory_gb={memory}"), expected, 1e-9)
        assert torch.get_num_threads() == count


class Counted:
    """Four pieces of five blocks of ten rows, which count how often they are decoded."""

    BYTES = 50 * 4

    def __init__(self, claimed=BYTES):
        self.decoded = collections.Counter()
        self.pieces = [
            Piece(start, start + 50, claimed, lambda start=start: self.blocks(start))
            for start in range(0, 200, 50)
        ]

    def blocks(self, start):
        for first in range(start, start + 50, 10):
            self.decoded[start] += 1
            yield Block(first, torch.zeros(10), None)


def on_cpu(pieces, cache_bytes):
    return Stream(pieces, Feed(torch.device("cpu"), None), cache_bytes)


def starts(stream, rows, again):
    return stream.scan(np.array(rows, np.int32), lambda block: block.start, again=again)


def test_a_job_with_a_split_is_decoded_once():
    source = Counted()
    stream = on_cpu(source.pieces, 2 * Counted.BYTES)
    for _ in range(3):
        assert starts(stream, range(60), again=True) == list(range(0, 100, 10))
    assert starts(stream, range(60, 200), again=False) == list(range(50, 200, 10))
    assert source.decoded == dict.fromkeys(range(0, 200, 50), 5)


@pytest.mark.parametrize(
    "claimed", [Counted.BYTES, 1], ids=["as estimated", "larger than estimated"]
)
def test_what_does_not_fit_is_read_again(claimed):
    source = Counted(claimed)
    stream = on_cpu(source.pieces, Counted.BYTES + 50)
    for _ in range(2):
        assert starts(stream, range(200), again=True) == list(range(0, 200, 10))
    assert sorted(source.decoded.values()) == [5, 10, 10, 10]


def test_decoding_stops_after_the_last_row_that_is_needed():
    source = Counted()
    assert starts(on_cpu(source.pieces, 0), [50, 61], again=True) == [50, 60]
    assert source.decoded[50] < 5


def test_one_piece_is_decoded_ahead_of_the_work_on_it(block_bytes, threads):
    block_bytes(1)
    threads(5)
    all_at_once = threading.Barrier(5, timeout=30)
    stream = on_cpu(Counted().pieces[:1], 0)
    arrivals = stream.scan(np.arange(50, dtype=np.int32), lambda _: all_at_once.wait(), again=False)
    assert sorted(arrivals) == list(range(5))
