"""The reader of pages gives what pyarrow gives, hands over what it cannot prove, or refuses."""

import contextlib
import itertools
import json
import os
import threading
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fuzz_pages
from calsweep import InputError
from calsweep.config.compose import compose_one
from calsweep.io.read.files import FileSource
from calsweep.io.read.pages import PageReader, UnsupportedError, chunk_of, header, open_column, page
from calsweep.io.read.pages.extents import InMemory
from calsweep.io.read.source import Buffers
from calsweep.io.storage.location import Location
from calsweep.kernels.cpu import runs
from helpers import assert_same, overconfident, vectors

FILES = Path(__file__).parent / "parquet"
CONFIG = compose_one([])


def batches(path, column="logits", size=1 << 20):
    for partition in FileSource(str(path), CONFIG).partitions([column], Buffers(size)):
        yield from partition.read(["label"], True)


def decoders_of(path, column="logits", size=1 << 20):
    """After checking each row, with its number and its label, against pyarrow's."""
    table, decoders, start = pq.read_table(path), [], 0
    for batch in batches(path, column, size):
        (values,), expected = batch.predictions, table.slice(start, batch.rows)
        rows = values.tolist() if batch.decoder == "pages" else values.to_pylist()
        assert (batch.start, repr(rows)) == (start, repr(expected[column].to_pylist()))
        assert batch.keys["label"].to_pylist() == expected["label"].to_pylist()
        decoders.append(batch.decoder)
        start += batch.rows
    assert start == len(table)
    return list(dict.fromkeys(decoders))


def lists_of(rows, dtype, kind):
    flat = [value for row in rows for value in row or []]
    values = pa.array(np.array(flat, dtype), mask=np.array([v is None for v in flat], bool))
    offsets = np.cumsum([0, *(len(row or []) for row in rows)])
    lists = pa.ListArray.from_arrays(offsets, values, mask=pa.array([row is None for row in rows]))
    element = pa.field("element", values.type, nullable=kind != "required")
    return lists.cast(
        {"large": pa.large_list(element), "fixed": pa.list_(element, len(rows[0] or [0]))}.get(
            kind, pa.list_(element)
        )
    )


def spoil(rows, flaw, at):
    """Most of these keep the number of values, so that only the levels show them."""
    here, other = rows[at], rows[at - 1]
    if flaw == "a null":
        here[-1] = None
    elif flaw == "ragged":
        other.append(here.pop())
    elif flaw == "longer":
        here.append(1.0)
    else:
        other += here[1:]
        rows[at] = None if flaw == "a null row" else []


LAYOUTS = st.fixed_dictionaries(
    {
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "compression": st.sampled_from(["none", "snappy", "zstd"]),
        "data_page_size": st.sampled_from([40, 300, 1 << 20]),
        "write_batch_size": st.sampled_from([7, 64, 1024]),
        "row_group_size": st.sampled_from([9, 40, 1000]),
        "dictionary_pagesize_limit": st.sampled_from([100, 1 << 20]),
        "write_page_checksum": st.booleans(),
        "write_page_index": st.booleans(),
        "write_statistics": st.booleans(),
    }
)
TABLES = {
    "layout": LAYOUTS,
    "encoding": st.sampled_from([None, None, "PLAIN", "BYTE_STREAM_SPLIT"]),
    "dtype": st.sampled_from(["f2", "f4", "f8"]),
    "shape": st.tuples(st.integers(2, 70), st.sampled_from([2, 3, 4, 7, 8, 9, 10, 17, 100])),
    "distinct": st.sampled_from([1, 2, 37, 5000]),
    "size": st.sampled_from([1, 500, 1 << 20]),
}


def random_rows(shape, distinct):
    """With two values or fewer, they come in long runs."""
    rng = np.random.default_rng(shape)
    values = np.append(rng.standard_normal(distinct), [np.nan, -np.inf] * (distinct > 2))
    drawn = rng.choice(values, shape[0] * shape[1]).repeat(1 if distinct > 2 else 21)
    return drawn[: shape[0] * shape[1]].reshape(shape).tolist()


def write_lists(lists, encoding=None, nullable=True, **layout):
    fields = [("label", pa.int64()), pa.field("logits", lists.type, nullable)]
    table = pa.table([np.arange(len(lists)), lists], schema=pa.schema(fields))
    encodings = encoding and {"logits.list.element": encoding}
    pq.write_table(
        table, "a.parquet", use_dictionary=not encoding, column_encoding=encodings, **layout
    )
    return "a.parquet"


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["list", "large", "fixed", "required"]), nullable=st.booleans(), **TABLES
)
def test_whole_rows_are_read_by_pages(
    layout, encoding, dtype, shape, distinct, size, kind, nullable
):
    lists = lists_of(random_rows(shape, distinct), dtype, kind)
    assert decoders_of(write_lists(lists, encoding, nullable, **layout), size=size) == ["pages"]


@settings(max_examples=150)
@given(
    flaw=st.sampled_from(["a null", "ragged", "longer", "a null row", "an empty row"]),
    at=st.integers(0, 1000),
    **TABLES,
)
def test_other_rows_go_to_pyarrow(layout, encoding, dtype, shape, distinct, size, flaw, at):
    rows = random_rows(shape, distinct)
    spoil(rows, flaw, at % len(rows))
    path = write_lists(lists_of(rows, dtype, "list"), encoding, **layout)
    is_a_group = len(rows) % layout["row_group_size"] == 1  # a lone row has a length of its own
    assert decoders_of(path, size=size) != ["pages"] or (is_a_group and flaw == "longer")


def cut_into_pages(lengths, page_values):
    """A reader of the values 0, 1, ... in V1 pages that end anywhere, as older writers' do."""
    repetitions, content = [int(at > 0) for length in lengths for at in range(length)], b""
    for start in range(0, len(repetitions), page_values):
        ours = repetitions[start : start + page_values]
        levels = (encoded(each, 1, [1]).tobytes() for each in (ours, [1] * len(ours)))
        body = b"".join(len(each).to_bytes(4, "little") + each for each in levels)
        body += np.arange(start, start + len(ours), dtype="f4").tobytes()
        outer, inner = (
            b"".join(b"\x15" + varint(2 * number) for number in numbers)
            for numbers in ([0, len(body), len(body)], [len(ours), 0, 3, 3])
        )
        content += outer + b"\x2c" + inner + b"\0\0" + body
    count, stored = len(repetitions), InMemory(np.frombuffer(bytearray(content), np.uint8))
    chunk = page.ColumnChunk(0, len(content), None, count, count // len(lengths), 1, np.dtype("u4"))
    return PageReader([chunk], lambda *_: stored, Buffers())


@pytest.mark.parametrize("page_values", [1, 3, 7, 12, 50])
def test_rows_may_span_pages(page_values):
    reader = cut_into_pages([5] * 9, page_values)
    reader.skip(2)
    assert [*reader.read(3).ravel(), *reader.read(4).ravel()] == list(range(10, 45))


def test_a_row_is_given_only_once_its_end_and_its_number_are_known():
    """A pass may stop after any batch, and a rank may start at any row."""
    reader = cut_into_pages([4, 8, 2, 2, 4, 4], 4)
    assert reader.read(1).tolist() == [[0, 1, 2, 3]]
    with pytest.raises(UnsupportedError, match="different lengths"):
        reader.read(1)
    with pytest.raises(UnsupportedError, match="different lengths"):
        cut_into_pages([8, 2, 2, 4, 4], 4).skip(3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("distinct", [3, 100_000])
def test_polars_and_duckdb(dtype, distinct):
    if dtype == "f2" and not hasattr(pl, "Float16"):
        pytest.skip("this polars has no float16")
    values = np.random.default_rng(0).integers(distinct, size=(3000, 11)) / 7
    table = pa.table({"logits": vectors(values.astype(dtype)), "label": np.arange(3000)})
    frame = pl.DataFrame(table)
    frame.write_parquet("array.parquet")
    frame.with_columns(pl.col("logits").arr.to_list()).write_parquet(
        "list.parquet", data_page_size=5000, row_group_size=1100, compression="snappy"
    )
    for version in ("v1", "v2") if dtype != "f2" else ():
        duckdb.sql(f"COPY (FROM frame) TO '{version}.parquet' (PARQUET_VERSION {version})")
    for path in Path().glob("*.parquet"):
        assert decoders_of(path, size=30_000) == ["pages"], path


@pytest.mark.parametrize("column", ["logits", "wide", "few"])
def test_spark(column):
    """Spark 4 wrote it with its defaults, but for 40 rows to a page."""
    assert decoders_of(FILES / "spark.parquet", column, size=700) == ["pages"]


@pytest.mark.parametrize(
    ("options", "dtype", "decoder"),
    [
        ({}, "f4", "pages"),
        ({"compression": "gzip"}, "f4", "pyarrow (GZIP compression)"),
        ({}, "i4", "pyarrow (lists of int32)"),
    ],
)
def test_a_job_says_what_decoded_it(options, dtype, decoder, write, run):
    logits, labels = overconfident()
    logits = logits.round().astype(dtype)
    results = run(write(options=options, logits=logits, label=labels))
    assert json.loads(results.jobs["versions"].item())["decoder"] == decoder
    other = write("lz4.parquet", {"compression": "lz4"}, logits=logits, label=labels)
    assert_same(results, run(other), 0)


@pytest.mark.parametrize(("codec", "pages"), [("snappy", page.Page), ("none", page.PlainPages)])
def test_threads_share_one_row_group(codec, pages, write, threads, monkeypatch):
    logits, labels = overconfident(4000, 20)
    options = {"data_page_size": 2000, "compression": codec, "use_dictionary": False}
    path = write(options=options, logits=logits, label=labels)
    fill, meeting, calls = pages.fill, threading.Barrier(3, timeout=60), itertools.count()

    def filling(*arguments):
        if next(calls) < 3:
            meeting.wait()
        fill(*arguments)

    monkeypatch.setattr(pages, "fill", filling)
    threads(3)
    assert decoders_of(path, size=40_000) == ["pages"]


# Damage.


def varint(number):
    groups = [number >> shift & 127 for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def pages_in(path):
    """The offset and the header of each page of the logits."""
    content, chunk = Path(path).read_bytes(), pq.read_metadata(path).row_group(0).column(1)
    start = at = chunk.dictionary_page_offset or chunk.data_page_offset
    while at < start + chunk.total_compressed_size:
        yield at, (found := header.parse_header(content[at:]))
        at += found.length + found.stored_size


POOLS = []  # they must outlive their buffers
EVERY_KIND = pytest.mark.parametrize(
    ("version", "codec", "encoding"),
    list(itertools.product(["1.0", "2.0"], ["none", "snappy", "zstd"], [None, "PLAIN"])),
)


def small_file(version, codec, encoding, **more):
    layout = {"data_page_size": 1, "write_batch_size": 200, "write_statistics": False, **more}
    lists = lists_of(random_rows((60, 10), 20), "f4", "list")
    return write_lists(lists, encoding, data_page_version=version, compression=codec, **layout)


@pytest.fixture
def pool():
    """Arrow's, with a peak that owes nothing to earlier tests."""
    usual = pa.default_memory_pool()
    POOLS.append(pa.proxy_memory_pool(usual))
    pa.set_memory_pool(POOLS[-1])
    yield POOLS[-1]
    pa.set_memory_pool(usual)


@EVERY_KIND
def test_a_header_that_lies_about_a_size(version, codec, encoding, monkeypatch, pool):
    path, parse = small_file(version, codec, encoding), header.parse_header
    monkeypatch.setattr(page, "_plain_pages", lambda *_: None)  # which would read the true one
    sizes = "size", "stored_size", "values", "repetition_bytes", "definition_bytes"
    for (_, true), name in itertools.product(list(pages_in(path)), sizes):
        size = getattr(true, name)
        for lie in {-1, 0, size - 1, size + 1, size + 4, 2**31 - 1} - {size} if size else ():
            lying = true._replace(**{name: lie})
            monkeypatch.setattr(
                page,
                "parse_header",
                lambda data, true=true, lying=lying: lying if parse(data) == true else parse(data),
            )
            # What is handed over is pyarrow's to judge, and it is not told this lie.
            with contextlib.suppress(InputError):
                assert decoders_of(path) != ["pages"], (name, lie)
    assert 0 < pool.max_memory() < 2**30


@EVERY_KIND
def test_any_changed_byte_of_a_header_is_refused_or_harmless(version, codec, encoding):
    path = small_file(version, codec, encoding, write_page_checksum=True)
    content, refused = Path(path).read_bytes(), 0
    (expected,) = (batch.predictions[0].tolist() for batch in batches(path))
    for start, found in list(pages_in(path))[-2:]:
        for at, bit in itertools.product(range(start, start + found.length), (2, 64)):
            Path(path).write_bytes(content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :])
            try:
                (values,) = (batch.predictions[0] for batch in batches(path))
            except InputError:
                refused += 1
            else:
                assert repr(values.tolist()) == repr(expected)
    assert refused > 20


def test_the_values_of_plain_pages_take_one_read(monkeypatch):
    path, preadv, sizes = small_file("1.0", "none", "PLAIN"), os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(preadv(*given)) or sizes[-1])
    (values,) = (batch.predictions[0] for batch in batches(path))
    assert len(list(pages_in(path))) > len(sizes) == 1
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: preadv(file, parts[:2], at))
    (after_short_reads,) = (batch.predictions[0] for batch in batches(path))
    assert repr(after_short_reads.tolist()) == repr(values.tolist())


def test_plain_pages_are_refused_together_as_they_are_one_by_one(monkeypatch):
    path = small_file("1.0", "none", "PLAIN", write_statistics=True)
    content, (start, found) = Path(path).read_bytes(), list(pages_in(path))[1]
    chunk = chunk_of(pq.read_metadata(path), 0, 1, pa.list_(pa.float32()))
    levels_end = start + found.length + found.size - 4 * found.values

    def outcome(run_bytes):
        try:
            with open_column(Location(path), [chunk], Buffers(run_bytes), 1) as reader:
                return reader.read(60).numpy().tobytes()
        except (OSError, UnsupportedError) as error:
            return repr(error)

    outcomes = set()
    for at, bit in itertools.product(range(start, levels_end), range(8)):
        Path(path).write_bytes(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
        outcomes.add(together := outcome(1 << 20))
        assert together == outcome(0), (at - start, bit)
    assert len(outcomes) > 5


@EVERY_KIND
def test_a_checksum_is_checked_in_every_page(version, codec, encoding):
    path = small_file(version, codec, encoding, write_page_checksum=True)
    content = Path(path).read_bytes()
    for start, found in list(pages_in(path)):
        at = start + found.length + found.stored_size - 1
        Path(path).write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(InputError, match=r"^a\.parquet: cannot be read .*checksum"):
            list(batches(path))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_file_cut_short_while_it_is_read(version):
    reading = batches(path := small_file(version, "none", "PLAIN"), size=400)
    next(reading)
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(InputError, match=r"^a\.parquet: it changed while it was read"):
        next(reading), next(reading), next(reading)


def test_what_the_fuzzer_reached_is_read_rightly_or_refused():
    assert all(map(fuzz_pages.check, fuzz_pages.seeds()))
    kept = [bytes.fromhex(line) for line in (FILES / "fuzzed.txt").read_text().split()]
    assert 0 < sum(map(fuzz_pages.check, kept)) < len(kept)


# Runs, as no writer at hand would cut them.


def encoded(values, width, cuts):
    data, at, cuts = b"", 0, itertools.cycle(cuts)
    while at < len(values):
        if (cut := next(cuts)) % 2:
            run = values[at : at + 8 * (cut // 2 + 1)]
            groups = -(-len(run) // 8)
            bits = sum(value << place * width for place, value in enumerate(run))
            data += varint(2 * groups + 1) + bits.to_bytes(groups * width, "little")
        else:
            run = list(next(itertools.groupby(values[at : at + cut + 1]))[1])
            data += varint(2 * len(run)) + run[0].to_bytes((width + 7) // 8, "little")
        at += len(run)
    return np.frombuffer(bytearray(data), np.uint8)


CUTS = st.lists(st.integers(0, 9), min_size=1, max_size=6)


@settings(max_examples=300)
@given(st.integers(2, 20), st.integers(0, 19), st.integers(1, 90), st.integers(1, 3), CUTS)
def test_levels_pass_only_if_every_one_is_right(length, until_row, count, level, cuts):
    until_row %= length
    repetitions = [int((at - until_row) % length != 0) for at in range(count)]
    for check, levels, width, more in (
        (runs.check_repetitions, repetitions, 1, (length, until_row)),
        (runs.check_definitions, [level] * count, level.bit_length(), (level,)),
    ):
        data = encoded(levels, width, cuts)
        assert check(data, count, *more) == len(data)
        assert check(data[:-1], count, *more) == runs.DAMAGED or width == 2
        for at in range(count):
            wrong = encoded([*levels[:at], levels[at] ^ 1, *levels[at + 1 :]], width, cuts)
            assert check(wrong, count, *more) == runs.DIFFERENT


@settings(max_examples=200)
@given(st.integers(0, 32), st.lists(st.integers(0, 300), min_size=1), st.integers(0, 50), CUTS)
def test_indices_of_any_width_from_any_place(width, indices, skipped, cuts):
    indices = [index % (1 << width) for index in indices]
    data = np.append(np.uint8(width), encoded(indices, width, cuts))
    wanted = indices[(skipped := skipped % len(indices)) :]
    dictionary, values = np.arange(1000, 1301, dtype="u4"), np.zeros(len(wanted), "u4")
    assert runs.look_up(data, skipped, dictionary, values)
    assert values.tolist() == dictionary[wanted].tolist()
    assert not runs.look_up(data, skipped, dictionary[: max(wanted)], values)
    assert not runs.look_up(data, skipped + 8, dictionary, values)
