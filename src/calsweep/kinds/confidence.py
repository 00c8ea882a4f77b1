"""A stated confidence, and inputs with no confidence. Class 1 means a right answer."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep import limits
from calsweep.config.schema import Data
from calsweep.errors import InputError, counted, listing
from calsweep.kinds.labels import RowFilter, as_numbers
from calsweep.kinds.probabilities import BinaryProbability
from calsweep.read import types
from calsweep.read.columns import Codes, Mask, encode, missing, spelled, text_of
from calsweep.read.formats import TRUTH_WORDS
from calsweep.read.source import Source
from calsweep.read.types import is_numeric


class Confidence(BinaryProbability):
    name = role = "confidence"
    settings: ClassVar[tuple[str, ...]] = "scale", "prediction", "pass_mark", "success"
    has_classes = ties_complements = False

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        self.positive = True

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return kinds[0] == pa.null() or super().takes(kinds)  # null, as when every row abstains

    @property
    def label_columns(self) -> dict[str, str]:
        if self.data.prediction:
            return {"data.label": self.data.label, "data.prediction": self.data.prediction}
        return {"data.correct": self.data.correct}

    @property
    def answer_columns(self) -> list[str]:
        return [*self.label_columns.values(), *self.columns]

    def are_class_numbers(self, bounds: pa.Array) -> bool:
        is_converted = self.data.success or self.data.pass_mark is not None
        return not is_converted and super().are_class_numbers(bounds)

    def read_labels(self, columns: Mapping[str, pa.Array], rows: RowFilter) -> Codes:
        name = self.data.label if self.data.prediction else self.data.correct
        self._filter_labels(columns[name], name, rows)
        if self.data.prediction:
            return _agreement(columns, self.data.prediction, name, rows).astype(np.int32)
        if self.data.success:
            codes, words = _words(columns[name])
            rows.reject(np.isin(words, ["", "nan"]).take(codes), name, lambda _: "it is empty.")
            return np.isin(words, self._success).astype(np.int32).take(codes)
        return _successes(columns[name], name, self.data.pass_mark, rows).astype(np.int32)

    @property
    def _success(self) -> list[str]:
        return _words(pa.array(list(map(text_of, self.data.success or [])), pa.string()))[1]

    def count_remarks(self, columns: Mapping[str, pa.Array], chosen: Mask) -> dict[str, int]:
        if not self.data.success:
            return {}
        codes, words = _words(columns[self.data.correct])
        counts: collections.Counter[str] = collections.Counter()
        for word, count in zip(
            words, np.bincount(codes[chosen], minlength=len(words)), strict=True
        ):
            counts[word] += int(count)
        what = f"{self.source_name}, column {self.data.correct!r}: distinct outcomes"
        limits.enforce(len(+counts), limits.OUTCOMES, what, "Check data.correct.")
        return dict(+counts)

    def remarks(self, counts: Mapping[str, int], wants_nll: bool) -> Iterator[str]:
        others = {word: count for word, count in counts.items() if word not in self._success}
        shown, where = listing(sorted(others)), f"column {self.data.correct!r}"
        if len(others) == len(counts) > 1:
            raise InputError(
                f"{self.source_name}: {where} never has data.success={self.data.success}. Choose "
                f"among {shown}."
            )
        if len(others) == len(counts):
            yield f"The {where} has only {shown}, so every row counts as a failure."
        elif len(others) > 1:
            each = ", ".join(
                f"{w!r} in {counted(n, 'row')}" for w, n in sorted(others.items())[:20]
            )
            yield f"In {where}, these count as failures: {each}."


class Outcomes(Confidence):
    """Outcomes alone. They are scored with a constant confidence, which is never reported."""

    name, role = "outcome", None  # type: ignore[assignment]
    has_confidence = False


class Runs(Outcomes):
    """Rows with no outcome either, for the studies that need none."""

    name = "nothing"
    has_outcome = False

    @property
    def label_columns(self) -> dict[str, str]:
        return {}

    def read_labels(self, columns: Mapping[str, pa.Array], rows: RowFilter) -> Codes:
        return np.zeros(len(rows.kept), np.int32)


def _words(column: pa.Array) -> tuple[Codes, list[str]]:
    """Codes and case-folded words. yes and no become true and false, as they do in YAML."""
    codes, values = encode(column)
    words = ((word or "").strip().casefold() for word in spelled(values).to_pylist())
    truths = {word: str(bool(TRUTH_WORDS[word])).lower() for word in ("yes", "no")}
    return codes, [truths.get(word, word) for word in words]


def _successes(column: pa.Array, name: str, mark: float | None, rows: RowFilter) -> Mask:
    numbers = as_numbers(column)

    def complaint(row: int) -> str:
        way_out = "If outcomes are words, list those that mean success in data.success."
        if np.isfinite(numbers[row]):
            way_out = "For a reward or a grade, set data.pass_mark to the least that is a success."
        if 0 < numbers[row] < 1:
            way_out += " For a tie or a share of votes, set data.fractional=true."
        demand = "true, false, 0 or 1" if mark is None else "a number"
        return f"the label {column[row].as_py()!r} is not {demand}. {way_out}"

    if mark is None:
        rows.reject((numbers != 0) & (numbers != 1), name, complaint)
        return np.asarray(numbers == 1)
    rows.reject(~np.isfinite(numbers), name, complaint)
    is_narrow = pa.types.is_floating(column.type)  # float32's 0.7 meets a mark of 0.7
    return np.asarray(numbers >= (column.type.to_pandas_dtype()(mark) if is_narrow else mark))


def _agreement(columns: Mapping[str, pa.Array], answer: str, label: str, rows: RowFilter) -> Mask:
    sides = [columns[answer], columns[label]]
    for name, side in zip((answer, label), sides, strict=True):
        rows.reject(missing(side), name, lambda _: "the value is null or NaN.")
    if is_numeric(sides[0].type) != is_numeric(sides[1].type):
        kinds = " and ".join(str(types.plain(side.type)) for side in sides)
        raise InputError(
            f"{rows.source.name}: columns {answer!r} and {label!r} are {kinds}, and cannot be "
            "compared. Store both as numbers or both as text."
        )
    coded = [encode(side.cast(pa.int8()) if side.type == pa.bool_() else side) for side in sides]
    shared = pc.unique(pa.concat_arrays([spelled(side.values) for side in coded]))
    said, true = (
        pc.index_in(spelled(values), shared).to_numpy().take(codes) for codes, values in coded
    )
    return np.asarray(said == true)
