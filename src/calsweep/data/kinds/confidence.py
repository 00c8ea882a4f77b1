"""A stated confidence, and inputs with no confidence. Class 1 means a right answer."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core import limits
from calsweep.core.arrays import Codes, Mask
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Data
from calsweep.data.kinds.labels import Columns, RowFilter, as_numbers, folded, mind_their_spelling
from calsweep.data.kinds.probabilities import BinaryProbability
from calsweep.io.read.columns import as_mask, encode, missing, nulls, spelled, text_of
from calsweep.io.read.formats import TRUTH_WORDS
from calsweep.io.read.source import Source
from calsweep.io.read.types import is_numeric, plain

OF_OUTCOMES = "prediction", "pass_mark", "success", "fractional"  # keys under `data`
_APPROVALS = ""  # among the counts of outcomes, none of which is empty
_LIST_THE_CLASSES = (
    "Spell both alike. Or if one has names and the other their numbers, list the names from "
    "number 0 on, as in 'data.classes=[no,maybe,surely]'."
)


class Confidence(BinaryProbability):
    name = role = "confidence"
    settings: ClassVar[tuple[str, ...]] = "scale", *OF_OUTCOMES
    has_classes = ties_complements = False

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        self.positive = True
        self._labels: pa.Array | None = None  # the distinct ones, if answers are compared as text
        self._folds = False  # whether spaces and letter case are then ignored

    def check_classes(self, classes: int) -> None:
        """Check nothing: its two classes are right and wrong, whatever data.classes lists."""

    def has_unclear_labels(self, source: Source) -> bool:
        is_compared = "data.label" in self.label_columns and not self.data.classes
        return is_compared and not is_numeric(source.type_of(self.data.label))

    def settle_labels(self, values: pa.Array, counts: npt.NDArray[np.int64]) -> None:
        self._labels = spelled(values.filter(counts > 0)).drop_null()
        self._folds = not mind_their_spelling(self._labels)

    def _compared(self, words: pa.Array) -> pa.Array:
        return folded(words) if self._folds else words

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return kinds[0] == pa.null() or super().takes(kinds)  # null, as when every row abstains

    @property
    def label_columns(self) -> dict[str, str]:
        if self.data.prediction:
            return {"data.label": self.data.label, "data.prediction": self.data.prediction}
        return {"data.correct": self.data.correct}

    @property
    def answer_column(self) -> str | None:
        """The column of the model's answers, if they are compared with labels."""
        return self.data.prediction

    def _answers_in(self, columns: Columns) -> pa.Array:
        return columns[str(self.answer_column)]

    @property
    def answer_columns(self) -> list[str]:
        return [*self.label_columns.values(), *self.columns]

    def are_class_numbers(self, bounds: pa.Array) -> bool:
        is_converted = self.data.success or self.data.pass_mark is not None
        return not is_converted and super().are_class_numbers(bounds)

    def read_labels(self, columns: Columns, rows: RowFilter) -> Codes:
        name = self.data.label if self.data.prediction else self.data.correct
        self._filter_labels(columns[name], name, rows)
        if self.data.prediction:
            return self._agreement(columns, [self.data.prediction, name], rows).astype(np.int32)
        return self._are_successes(columns[name], name, rows).astype(np.int32)

    def read_verdicts(self, column: pa.Array, rows: RowFilter) -> Mask:
        """Read whether a judge calls each row right [n], as outcomes are read."""
        name, data = str(self.data.judge), self.data
        if column.null_count:
            rows.reject(nulls(column), name, "the judge's verdict is null.")
        if column.type == pa.bool_():
            return as_mask(column)
        if data.success or data.pass_mark is not None:
            return self._are_successes(column, name, rows)
        numbers = as_numbers(column)
        fault = (
            "is not true, false, 0 or 1. List the words for a success, of both verdicts and true "
            "labels, in data.success. Or if both are grades on one scale, set data.pass_mark."
        )
        is_bad = (numbers != 0) & (numbers != 1)
        rows.reject(is_bad, name, lambda row: f"the verdict {column[row].as_py()!r} {fault}")
        return np.asarray(numbers == 1)

    def _are_successes(self, column: pa.Array, name: str, rows: RowFilter) -> Mask:
        if not self.data.success:
            return _successes(column, name, self.data, rows)
        codes, words = _words(column)
        rows.reject(np.isin(words, ["", "nan"]).take(codes), name, "it is empty.")
        return np.isin(words, self._success).take(codes)

    def _agreement(self, columns: Columns, names: list[str], rows: RowFilter) -> Mask:
        """Whether the answers, in the first of these columns, are the labels in the second."""
        sides = [columns[name] for name in names]
        for name, side in zip(names, sides, strict=True):
            rows.reject(missing(side), name, "the value is null or NaN.")
        is_mixed = is_numeric(sides[0].type) != is_numeric(sides[1].type)
        if is_mixed and not self.class_names and pa.null() not in [side.type for side in sides]:
            kinds = " and ".join(str(plain(side.type)) for side in sides)
            fault = f"columns {names[0]!r} and {names[1]!r} are {kinds}, and cannot be compared"
            raise InputError(f"{self.source_name}: {fault}. {_LIST_THE_CLASSES}")
        said, true = (encode(s.cast(pa.int8()) if s.type == pa.bool_() else s) for s in sides)
        words = [self.canonical(spelled(side.values)) for side in (said, true)]
        shared = pc.unique(pa.concat_arrays(words))
        of_said, of_true = (pc.index_in(own, shared).to_numpy() for own in words)
        return np.asarray(of_said.take(said.codes) == of_true.take(true.codes))

    def canonical(self, words: pa.Array) -> pa.Array:
        """Spell answers and labels alike where they count as the same."""
        return self._as_classes(self._compared(words))

    def _as_classes(self, words: pa.Array) -> pa.Array:
        """Replace the names that data.classes lists by their numbers. Other words stay."""
        if not self.class_names:
            return words
        places, names = _words(pa.array(self.class_names))
        numbers = {names[place]: str(number) for number, place in enumerate(places)}
        codes, distinct = _words(words)
        replaced = [numbers.get(word, word) for word in distinct]
        return pa.array(replaced, pa.large_string()).take(codes)

    @property
    def _success(self) -> list[str]:
        return _words(pa.array(list(map(text_of, self.data.success or [])), pa.string()))[1]

    def split(self, prepared: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits(prepared)
        right = torch.ones_like(logits[:, :1], dtype=torch.int64)
        return right, logits[:, 1].double() - logits[:, 0], logits

    def join(self, chosen: Tensor, log_odds: Tensor, others: Tensor) -> Tensor:
        odds = log_odds.to(others.dtype)
        return torch.stack([odds.neg().clamp(max=0), odds.clamp(max=0)], 1)

    def count_remarks(self, columns: Columns, chosen: Mask) -> dict[str, int]:
        if self.answer_column and self._labels is not None:
            codes, answers = encode(self._answers_in(columns))
            said = self._compared(spelled(answers))
            is_label = as_mask(pc.is_in(said, self._compared(self._labels)))
            return {"all": int(chosen.sum()), "labels": int((is_label[codes] & chosen).sum())}
        if not self.data.success:
            return {}
        codes, words = _words(columns[self.data.correct])
        counts: collections.Counter[str] = collections.Counter()
        counts[_APPROVALS] += self._approves_any(columns)
        of_words = np.bincount(codes[chosen], minlength=len(words))
        for word, count in zip(words, of_words, strict=True):
            counts[word] += int(count)
        what = f"{self.source_name}, column {self.data.correct!r}: distinct outcomes"
        limits.enforce(len(+counts), limits.OUTCOMES, what, "Check data.correct.")
        return dict(+counts)

    def _approves_any(self, columns: Columns) -> bool:
        """Whether data.success has a word of the judge's, if it needs one."""
        verdicts = columns.get(self.data.judge or "")
        if verdicts is None or verdicts.type == pa.bool_():
            return True
        return not set(_words(verdicts)[1]).isdisjoint(self._success)

    def remarks(self, counts: Mapping[str, int], wants_nll: bool) -> Iterator[str]:
        if self._labels is not None:
            if not counts["labels"] and 2 * len(self._labels) <= counts["all"]:
                some = listing(self._labels.to_pylist(), 5)
                fault = f"no answer in {self.answer_column!r} is one of the labels, {some}"
                way_out = _LIST_THE_CLASSES if self.data.prediction else "Spell both alike."
                raise InputError(f"{self.source_name}: {fault}. {way_out}")
            return
        if _APPROVALS not in counts:
            fault = f"column {self.data.judge!r} never has data.success={self.data.success}"
            raise InputError(f"{self.source_name}: {fault}. Add the judge's word for a success.")
        counts = {word: count for word, count in counts.items() if word != _APPROVALS}
        others = {word: count for word, count in counts.items() if word not in self._success}
        shown, where = listing(sorted(others)), f"column {self.data.correct!r}"
        if len(others) == len(counts) > 1:
            fault = f"{where} never has data.success={self.data.success}"
            raise InputError(f"{self.source_name}: {fault}. Choose among {shown}.")
        if len(others) == len(counts):
            yield f"The {where} has only {shown}, so every row counts as a failure."
        elif len(others) > 1:
            each = [f"{word!r} in {counted(n, 'row')}" for word, n in sorted(others.items())[:20]]
            yield f"In {where}, these count as failures: {', '.join(each)}."


class Outcomes(Confidence):
    """Outcomes alone. They are scored with a constant confidence, which is never reported."""

    name, role = "outcome", None  # type: ignore[assignment]
    has_confidence = False


class BareAnswers(Confidence):
    """The answers of a panel's judges, of which none gives a confidence. See `Plan.lacks`."""

    name, role = "outcome", None  # type: ignore[assignment]


class Runs(Outcomes):
    """Rows with no outcome either, for the studies that need none."""

    name = "nothing"
    has_outcome = False

    @property
    def label_columns(self) -> dict[str, str]:
        return {}

    def read_labels(self, columns: Columns, rows: RowFilter) -> Codes:
        return np.zeros(len(rows.kept), np.int32)


def _words(column: pa.Array) -> tuple[Codes, list[str]]:
    """Encode a column as case-folded words. yes and no become true and false, as in YAML."""
    codes, values = encode(column)
    words = ((word or "").strip().casefold() for word in spelled(values).to_pylist())
    truths = {word: str(bool(TRUTH_WORDS[word])).lower() for word in ("yes", "no")}
    return codes, [truths.get(word, word) for word in words]


def _successes(column: pa.Array, name: str, data: Data, rows: RowFilter) -> Mask:
    numbers, mark = as_numbers(column), data.pass_mark

    def complaint(row: int) -> str:
        way_out = "If outcomes are words, list those that mean success in data.success."
        if np.isfinite(numbers[row]):
            way_out = "For a reward or a grade, set data.pass_mark to the least that is a success."
        if data.judge:
            way_out = f"If it is undecided, leave the cell empty. {way_out}"
        elif 0 < numbers[row] < 1:
            way_out += " For a tie or a share of votes, set data.fractional=true."
        demand = "true, false, 0 or 1" if mark is None else "a number"
        return f"the label {column[row].as_py()!r} is not {demand}. {way_out}"

    if mark is None:
        rows.reject((numbers != 0) & (numbers != 1), name, complaint)
        return np.asarray(numbers == 1)
    rows.reject(~np.isfinite(numbers), name, complaint)
    is_narrow = pa.types.is_floating(column.type)  # float32's 0.7 meets a mark of 0.7
    return np.asarray(numbers >= (column.type.to_pandas_dtype()(mark) if is_narrow else mark))
