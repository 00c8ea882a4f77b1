"""Format version 1 of the result tables. docs/results.md says what each column means."""

import functools
import re
from collections.abc import Iterable

import pyarrow as pa

FORMAT_VERSION = 1
VERSION_KEY = b"calsweep.format_version"
WHOLE = "all"  # the slice that has all of a model's rows
DISCOVERED_GAP = "discovered_gap"  # the metric whose slices are named by their conditions
# Of the study monitor. Every period has the last, by which it is told from other slices.
ALARM, CHANGED, JUDGED = "monitor_alarm", "monitor_changed", "monitor_judged"

_TEXT, _FLOAT, _INT = pa.string(), pa.float64(), pa.int64()
_SAMPLE = {"calibrator": _TEXT, "fixed_t": _FLOAT, "slice_by": _TEXT, "slice": _TEXT}
_BINNING = {"scheme": _TEXT, "bins": _INT}
_INTERVAL = {"ci_low": _FLOAT, "ci_high": _FLOAT}
_ESTIMATE = {"n": _INT, "value": _FLOAT, **_INTERVAL, "stderr": _FLOAT}
_FIGURE = {"metric": _TEXT, **_BINNING, "param": _FLOAT, **_ESTIMATE}

FATES = "due", "scored", "abstained", "unanswered", "unlabelled", "invalid", "absent"
STAGES = ("read", "fit", "score", "measure")
LEADING = {"job": _TEXT, "source": _TEXT}
# Each table's own columns, which follow the leading ones and the key columns.
TABLES: dict[str, dict[str, pa.DataType]] = {
    "metrics": {**_SAMPLE, **_FIGURE},
    "bins": {
        **_SAMPLE,
        **_BINNING,
        "bin": _INT,
        "low": _FLOAT,
        "high": _FLOAT,
        "n": _INT,
        "weight": _FLOAT,
        "confidence": _FLOAT,
        "accuracy": _FLOAT,
        **_INTERVAL,
    },
    "calibrators": {
        "calibrator": _TEXT,
        "fitted_on": _TEXT,
        "held_out_fold": _TEXT,
        "n": _INT,
        "parameters": _TEXT,
        "converged": pa.bool_(),
        "at_bound": pa.bool_(),
    },
    "comparisons": {**_SAMPLE, "compared": _TEXT, "baseline": _TEXT, **_FIGURE, "verdict": _TEXT},
    "gates": {
        **_SAMPLE,
        **_FIGURE,
        "rule": _TEXT,
        "bound": _FLOAT,
        "absolute": pa.bool_(),
        "ci_strict": _FLOAT,
        "verdict": _TEXT,
        "rows_needed": _INT,
        "binding": pa.bool_(),
    },
    "jobs": {
        "status": _TEXT,
        "error": _TEXT,
        "warnings": pa.list_(_TEXT),
        "config": _TEXT,
        "fingerprint": _TEXT,
        "input_kind": _TEXT,
        "target": _TEXT,
        "classes": _INT,
        **{f"rows_{fate}": _INT for fate in ("read", "ignored", "dropped", "fitted", "evaluated")},
        "device": _TEXT,
        "threads": _INT,
        "versions": _TEXT,
        **dict.fromkeys(("planned", "started"), pa.timestamp("us", "UTC")),
        **{f"seconds_{stage}": _FLOAT for stage in STAGES},
    },
}

# Only some jobs have one of these, as those that run a study do.
STUDY_TABLES: dict[str, dict[str, pa.DataType]] = {
    "account": {
        "slice_by": _TEXT,
        "slice": _TEXT,
        **{f"rows_{fate}": _INT for fate in FATES},
        "missing_share": _FLOAT,
        "units_due": _INT,
        "accuracy_by_unit": _FLOAT,
    },
    "confident_errors": {
        "error_file": _TEXT,
        "error_row": _INT,
        "unit": _TEXT,
        "confidence": _FLOAT,
    },
    "conversations": {
        "calibrator": _TEXT,
        "fixed_t": _FLOAT,
        "unit": _TEXT,
        "rises": _INT,
        **dict.fromkeys(("first_turn", "last_turn", "first_gap", "last_gap"), _FLOAT),
    },
    "panel": {"unit": _TEXT, "n": _INT, "verdict": _TEXT, "confidence": _FLOAT, "reference": _TEXT},
}
ALL_TABLES = TABLES | STUDY_TABLES

_PATTERN = re.compile(r"\*|\^.*\$", re.DOTALL)
_TAKEN = {*LEADING, *(name for table in ALL_TABLES.values() for name in table)}


def key_names(wanted: Iterable[str]) -> list[str]:
    """Name key columns, with key_ in front of any that is taken, or a pattern to polars."""
    names: list[str] = []
    for name in wanted:
        while name in _TAKEN or name in names or _PATTERN.fullmatch(name):
            name = f"key_{name}"
        names.append(name)
    return names


@functools.lru_cache(32)
def table_schema(table: str, keys: pa.Schema) -> pa.Schema:
    fields = [*LEADING.items(), *keys, *ALL_TABLES[table].items()]
    return pa.schema(fields, metadata={VERSION_KEY: str(FORMAT_VERSION)})


def keys_of(jobs: pa.Schema) -> pa.Schema:
    """The key columns of a part of the table `jobs`."""
    return pa.schema(list(jobs)[len(LEADING) : jobs.get_field_index("status")])


def model_keys(columns: list[str], end: str = "calibrator") -> list[str]:
    """A table's key columns, which stand between `source` and `end`."""
    return columns[columns.index("source") + 1 : columns.index(end)]
