"""Fuzz the reader of Parquet pages with atheris, which is not among the project's dependencies.

    pip install atheris
    python scripts/fuzz_pages.py CORPUS_FOLDER -max_total_time=300

An input's first byte chooses one of some small files, and its rest replaces that file's column.
The tests replay tests/io/read/parquet/fuzzed.txt, which has an input a line in hexadecimal.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.io.read.pages import UnsupportedError, column, extents, header, page
from calsweep.io.read.source import Buffers
from calsweep.kernels.cpu import pages, runs

ROWS, _STEP = 12, 5
_KERNELS = "check_levels", "check_repetitions", "check_definitions", "look_up", "join_streams"


@functools.cache
def files() -> list[tuple[bytes, page.ColumnChunk]]:
    made = []
    layouts = ("f2", 3, "none"), ("f4", 20, "none"), ("f8", 2, "snappy"), ("f4", 9, "zstd")
    for (dtype, length, codec), version, encoding in itertools.product(
        layouts, ("1.0", "2.0"), (None, "PLAIN", "BYTE_STREAM_SPLIT")
    ):
        values = (np.arange(ROWS * length) // 9 % 5).astype(dtype)
        lists = pa.ListArray.from_arrays(np.arange(ROWS + 1) * length, values)
        pq.write_table(
            pa.table({"x": lists}),
            stream := pa.BufferOutputStream(),
            compression=codec,
            data_page_version=version,
            use_dictionary=not encoding,
            column_encoding=encoding,
            write_statistics=length == 3,
            write_page_checksum=length == 9,
            data_page_size=1,
            write_batch_size=7 * length,
        )
        metadata = pq.read_metadata(pa.BufferReader(content := stream.getvalue().to_pybytes()))
        made.append((content, column.chunk_of(metadata, 0, 0, lists.type)))
    return made


def seeds() -> Iterator[bytes]:
    for number, (content, chunk) in enumerate(files()):
        yield bytes([number]) + content[chunk.offset : chunk.offset + chunk.size]


def check(data: bytes) -> bool:
    """Whether it was read. If so, compiled and checked code agree, and so does pyarrow."""
    content, chunk = files()[data[0] % len(files()) if data else 0]
    stored = data[1 : 1 + chunk.size].ljust(chunk.size, b"\0")
    with _as_python():
        checked = _read(extents.InMemory(np.frombuffer(bytearray(stored), np.uint8)), chunk)
    with tempfile.TemporaryFile(buffering=0) as file:  # where plain pages are read together
        assert checked == _read(extents.OnDisk(file.fileno(), 0, file.write(stored)), chunk)
    if checked is None:
        return False
    whole = content[: chunk.offset] + stored + content[chunk.offset + chunk.size :]
    with contextlib.suppress(
        OSError, pa.ArrowException
    ):  # it checks fields that are of no use here
        lists = pq.ParquetFile(pa.BufferReader(whole)).read(use_threads=False)["x"].combine_chunks()
        assert lists.value_lengths().to_pylist() == [chunk.length] * ROWS
        assert lists.flatten().to_numpy().tobytes() == checked
    return True


def _read(held: extents.Extent, chunk: page.ColumnChunk) -> bytes | None:
    reader = column.PageReader([chunk], lambda *_: held, Buffers())
    try:
        parts = [reader.read(min(_STEP, ROWS - start)) for start in range(0, ROWS, _STEP)]
    except (OSError, UnsupportedError):
        return None
    return b"".join(part.numpy().tobytes() for part in parts)


@contextlib.contextmanager
def _as_python() -> Iterator[None]:
    """So that numpy checks each index, and atheris sees each branch."""

    def load_word(data: np.ndarray, at: int) -> np.uint64:
        assert at >= 0
        return data[at + np.arange(8)].view(np.uint64)[0]

    plain = {name: getattr(runs, name).py_func for name in _KERNELS}
    with (
        mock.patch.multiple(runs, load_word=load_word, **plain),
        mock.patch.object(pages, "read_header", pages.read_header.py_func),
    ):
        yield


def main() -> None:
    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed{number}").write_bytes(seed)
        assert check(seed)
    for owner in header, page, page.Page, pages, runs:
        for member in vars(owner).values():
            function = getattr(member, "py_func", member)
            if hasattr(function, "__code__") and function.__module__.startswith(page.__package__):
                atheris.instrument_func(function)
    atheris.Setup([*sys.argv, "-malloc_limit_mb=64"], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
