"""Formats that are read from start to end. Each is one class, and its suffixes in this table."""

from pathlib import PurePosixPath

from calsweep.io.read.formats.binary import Ipc, Npz
from calsweep.io.read.formats.delimited import Delimited
from calsweep.io.read.formats.format import Format, reading
from calsweep.io.read.formats.json_lines import JsonLines
from calsweep.io.read.formats.values import NO_NUMBER, TRUTH_WORDS

__all__ = ["FORMATS", "NO_NUMBER", "TRUTH_WORDS", "reading", "suffix_of"]

FORMATS: dict[str, type[Format]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), Delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLines),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Ipc),
    ".npz": Npz,
}
_PACKED = ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"


def suffix_of(name: str) -> str:
    """The suffix that names the format: .csv for a.CSV.gz."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem).suffix if path.suffix in _PACKED else "") or path.suffix
