"""The order in which a fold adds, and how often the passes of a job decode a row."""

import collections
import threading
import time

import numpy as np
import pytest

from calsweep.core.fold import fold
from calsweep.io.read.spans import SpanReader
from helpers import overconfident

PARTITIONS = [range(start, start + 5) for start in range(0, 40, 5)]


def slowly(batch):
    time.sleep(0.001 * (batch * 7 % 5))
    return [batch]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_batches_are_added_in_order(workers):
    assert fold(list(map(iter, PARTITIONS)), slowly, workers) == list(range(40))


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_earliest_error_is_raised(workers):
    def summarise(batch):
        if batch >= 9:
            time.sleep(0.05 * (batch == 9))
            raise ValueError(batch)

    with pytest.raises(ValueError, match=r"^9$"):
        fold(list(map(iter, PARTITIONS)), summarise, workers)


def test_threads_share_a_single_partition():
    all_at_once = threading.Barrier(5, timeout=30)
    arrivals = fold([iter(range(5))], lambda _: [all_at_once.wait()], 5)
    assert sorted(arrivals) == list(range(5))


@pytest.fixture
def decodings(write, run, block_bytes, monkeypatch):
    """Run on four row groups of 500 rows, and count the rows of logits decoded from each."""
    block_bytes(10_000)
    read, decoded = SpanReader.read, collections.Counter()

    def counting(reader, keys, with_predictions):
        for batch in read(reader, keys, with_predictions):
            decoded[reader.span.row_groups[0]] += batch.rows * with_predictions
            yield batch

    monkeypatch.setattr(SpanReader, "read", counting)

    def decodings(fit_rows, *overrides):
        logits, labels = overconfident(2000, 50)
        split = np.where(np.arange(2000) < fit_rows, "val", "test")
        options = {"row_group_size": 500}
        run(write(options=options, logits=logits, label=labels, split=split), *overrides)
        return [decoded[group] for group in range(4)]

    return decodings


def test_the_check_for_misread_input_decodes_no_more_than_its_rows(decodings):
    assert decodings(600) == [1000, 500, 500, 500]


def test_a_job_with_a_split_is_decoded_once(decodings, no_first_look):
    assert decodings(600) == [500] * 4


def test_what_does_not_fit_is_read_again(decodings, no_first_look):
    least, *others = sorted(decodings(0, "split.column=null", "memory_gb=0.00015"))
    assert least == 500
    assert min(others) >= 3 * 500


def test_a_pass_stops_after_the_last_row_that_it_needs(decodings, no_first_look):
    first, *others = decodings(60, "memory_gb=0")
    assert 500 < first < 2 * 500
    assert others == [500] * 3
