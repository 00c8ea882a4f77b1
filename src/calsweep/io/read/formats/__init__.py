"""Formats other than Parquet, by their suffixes. Those in `FORMATS` are read from start to end."""

from pathlib import PurePosixPath

from calsweep.io.read.formats.arrays import ARRAY_FORMATS
from calsweep.io.read.formats.binary import Ipc, Npz
from calsweep.io.read.formats.delimited import Delimited
from calsweep.io.read.formats.format import PACKED, Format, reading
from calsweep.io.read.formats.json_lines import JsonLines
from calsweep.io.read.formats.values import NO_NUMBER, TRUTH_WORDS
from calsweep.io.read.formats.workbook import Workbook

__all__ = [
    "ARRAY_FORMATS",
    "FORMATS",
    "NO_NUMBER",
    "READ",
    "REFUSED",
    "SELDOM_SHARDS",
    "TRUTH_WORDS",
    "reading",
    "suffix_of",
]

_WORKBOOKS = ".xlsx", ".xlsm"
FORMATS: dict[str, type[Format]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), Delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLines),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Ipc),
    **dict.fromkeys(_WORKBOOKS, Workbook),
    ".npz": Npz,
}
READ = FORMATS.keys() | ARRAY_FORMATS.keys()
# Beside files of another format, these are more often a model's weights, or a summary.
SELDOM_SHARDS = {*ARRAY_FORMATS, *_WORKBOOKS}

_PICKLE = "a pickle, which could run code and is never read. Save its arrays with numpy.savez."
_OF_R = "a data file of R. Save its table with write.csv, or with arrow::write_parquet."
REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".rda", ".rdata", ".rds"), _OF_R),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), "a workbook that is not .xlsx. Save it as that."),
    ".eval": "a log of Inspect. Convert it with `calsweep import inspect`.",
}


def suffix_of(name: str) -> str:
    """The suffix that names the format: .csv for a.CSV.gz."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem).suffix if path.suffix in PACKED else "") or path.suffix
