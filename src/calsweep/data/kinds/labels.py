"""Labels as class numbers, and the filter that sets aside the rows with a bad key."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes, Floats, Indices, Mask
from calsweep.core.errors import FIX_OR_DROP, InputError, listing
from calsweep.io.read import types
from calsweep.io.read.columns import encode, floats, integers, missing, spelled, texts, texts_by_row
from calsweep.io.read.formats import TRUTH_WORDS
from calsweep.io.read.formats.values import MISSING
from calsweep.io.read.source import Source

Columns = Mapping[str, pa.Array]  # of one batch, by name

OF_NUMBERS = (
    "For a forecast of a number, set data.mean and data.std, or data.quantiles and data.levels, "
    "or data.samples."
)
_FEWEST_MEASUREMENTS = 10  # distinct ones
_TRUTHS = {"false": 0.0, "true": 1.0}
_NUMBER = re.compile(r"\s*[+-]?[0-9]+(\.[0-9]*)?([eE][+-][0-9]+)?\s*")
_WRAPPED = re.compile(r"(?:tensor|array|np\.\w+)\((.*?)(?:, \w+=.*)?\)")


class RowFilter:
    """Tracks the rows of a batch that are kept. Later checks skip ignored and rejected rows."""

    def __init__(self, source: Source, rows: Sequence[int] | Indices, drops: bool) -> None:
        """`rows` are their numbers in the source."""
        self.source, self._rows, self._drops = source, rows, drops
        self.kept: Mask = np.ones(len(rows), np.bool_)
        self.rejected: Mask = np.zeros(len(rows), np.bool_)
        self._faults: dict[int, InputError] = {}

    def ignore(self, rows: Mask) -> None:
        if rows.any():
            self.kept &= ~rows

    def set_aside(self, rows: Mask) -> None:
        """Count rows as invalid, whatever data.invalid says."""
        self.rejected |= rows & self.kept
        self.ignore(rows)

    def reject(
        self,
        rows: Mask,
        column: str,
        complaint: str | Callable[[int], str],
        may_drop: bool = True,
        way_out: str = FIX_OR_DROP,
    ) -> None:
        """Count rows as invalid. A `complaint` that is a function takes the first one's index."""
        bad = rows & self.kept
        if not bad.any():
            return
        if not (self._drops and may_drop):
            first = int(bad.argmax())
            fault = complaint if isinstance(complaint, str) else complaint(first)
            message = f"{fault} {way_out}" if may_drop else fault
            self._faults[first] = self.source.bad_row(column, self._rows[first], message)
        self.rejected |= bad
        self.ignore(bad)

    @contextlib.contextmanager
    def among(self, some: Indices) -> Iterator["RowFilter"]:
        """Give a filter for some of its consecutive rows, whose findings then count here."""
        part = RowFilter(self.source, some + self._rows[0], self._drops)
        part.kept = self.kept[some]
        yield part
        self.kept[some] = part.kept
        self.rejected[some] |= part.rejected
        self._faults |= {int(some[row]): fault for row, fault in part._faults.items()}

    def raise_first(self) -> None:
        """Raise the earliest row's error over all checks, so it does not depend on batching."""
        if self._faults:
            raise self._faults[min(self._faults)]


def as_numbers(
    column: pa.Array, is_binary: bool = True, one_hot: bool = False
) -> npt.NDArray[np.integer | np.floating]:
    """Read labels as numbers, with NaN for other words. yes and no count only if `is_binary`."""
    if pa.types.is_integer(column.type):
        return integers(column)
    if pa.types.is_boolean(column.type) and not column.null_count:
        return np.asarray(column.to_numpy(zero_copy_only=False)).view(np.int8)
    if types.is_numeric(column.type):
        return floats(column)
    codes, values = encode(column)
    words = [word or "" for word in texts(values).to_pylist()]
    truths = TRUTH_WORDS if is_binary else _TRUTHS
    cells = [_numbers_in(word, truths) for word in words]
    # If any cell is a list of one item, [0, 1] is a list of classes, and not one-hot.
    pairs = zip(words, cells, strict=True)
    if one_hot and any(word[:1] == "[" and len(cell) == 1 for word, cell in pairs):
        one_hot = False
    read = [_only_number(cell, one_hot) for cell in cells]
    return np.asarray(np.array(read, float).take(codes))


def _numbers_in(word: str, truths: Mapping[str, float]) -> list[float]:
    """Read the numbers in a cell, which may be a printed list or tensor."""
    if match := _WRAPPED.fullmatch(word):
        word = match[1]
    is_list = word.startswith("[") and word.endswith("]")
    items = word.strip("[]").replace(",", " ").split() if is_list else [word]
    return [float(n) if _NUMBER.fullmatch(n) else truths.get(n.lower(), np.nan) for n in items]


def _only_number(cell: list[float], one_hot: bool) -> float:
    if len(cell) == 1:
        return cell[0]
    is_hot = one_hot and cell.count(1) == 1 and cell.count(0) == len(cell) - 1
    return cell.index(1) if is_hot else np.nan


def read_flags(column: pa.Array, name: str, rows: RowFilter, key: str = "") -> Mask:
    """Read flags [n]. Null is false, as many logs write only true. `key` can turn them off."""
    numbers = as_numbers(column)
    way_out = f" If the column means something else, set {key}=null." if key else ""
    bad = (numbers != 0) & (numbers != 1) & ~missing(column)
    if bad.any():  # `apply` passes a text file's cells on as they are
        bad &= ~np.isin(texts_by_row(column).fill_null("").to_pylist(), MISSING)
    fault = f"is not true, false, 0 or 1.{way_out}"
    rows.reject(bad, name, lambda row: f"{column[row].as_py()!r} {fault}")
    return np.asarray(numbers == 1)


def read_shares(column: pa.Array, name: str, rows: RowFilter) -> Floats:
    shares = floats(column) if types.is_numeric(column.type) else as_numbers(column).astype(float)
    is_share = (shares >= 0) & (shares <= 1)
    fault = "is not a number from 0 to 1."
    rows.reject(~is_share, name, lambda row: f"the outcome {column[row].as_py()!r} {fault}")
    return np.where(is_share, shares, 0)


def by_number(
    column: pa.Array, name: str, rows: RowFilter, is_binary: bool, mostly_words: bool
) -> Codes:
    """Read labels [n] as numbers. Stray words are bad rows, but mostly words need data.classes."""
    numbers = as_numbers(column, is_binary, one_hot=True)
    if mostly_words:
        way_out = (
            "List the label of each class, in the order of the predictions, as in "
            "'data.classes=[cat,dog]'."
        )
        if is_binary:
            way_out = (
                "List both labels, and last the one that the score is for: "
                "'data.classes=[ham,spam]' if it is the chance of spam."
            )
        rows.reject(
            np.isnan(numbers),
            name,
            lambda row: f"the label {column[row].as_py()!r} is not a number. {way_out}",
            may_drop=False,
        )
    if numbers.dtype.kind != "f" and -(2**31) < int(numbers.min()) <= int(numbers.max()) < 2**31:
        return numbers.astype(np.int32)
    bad = ~((numbers > -(2**31)) & (numbers < 2**31))
    if numbers.dtype.kind == "f":
        bad |= numbers != np.floor(numbers)

    is_beyond_a_share = bad & ~((numbers > 0) & (numbers < 1) & is_binary)
    is_measured = bad.any() and are_measurements(numbers[rows.kept], is_beyond_a_share[rows.kept])

    def complaint(row: int) -> str:
        fault = f"the label {column[row].as_py()!r} is not a class's number."
        if is_binary and 0 < numbers[row] < 1 and not is_measured:
            return f"{fault} For a tie or a share of votes, set data.fractional=true."
        return f"{fault} {OF_NUMBERS}" if is_measured else fault

    rows.reject(bad, name, complaint, may_drop=not is_measured)
    return (np.where(bad, 0, numbers) if bad.any() else numbers).astype(np.int32)


def are_measurements(labels: npt.NDArray[Any], is_no_class: Mask) -> bool:
    """Whether many labels are no class, and have many values, as where a number was forecast."""
    others = labels[is_no_class & np.isfinite(labels)]
    is_common = 4 * len(others) > len(labels)
    fewest = min(_FEWEST_MEASUREMENTS, max(3, len(labels) // 4))
    return is_common and len(np.unique(others)) >= fewest


def by_name(column: pa.Array, name: str, rows: RowFilter, classes: list[str]) -> Codes:
    codes, values = encode(column)
    words, known = spelled(values), spelled(pa.array(classes, pa.large_string()))
    if _are_truths(classes):
        # YAML reads no and yes as truths too, and Hydra reads them in any case.
        words, known = pc.utf8_lower(words), pc.utf8_lower(known)
        for word, truth in ("^yes$", "true"), ("^no$", "false"):
            words = pc.replace_substring_regex(words, word, truth)
    labels: Codes = pc.index_in(words, known).fill_null(-1).to_numpy().take(codes)
    if (labels < 0).any():
        unknown = f"is not among the classes, {listing(classes)}. Check data.classes."
        rows.reject(labels < 0, name, lambda row: f"the label {column[row].as_py()!r} {unknown}")
    return labels


def are_named(present: pa.Array, classes: list[str], where: str) -> bool:
    """Whether the labels are the prediction columns' names, rather than their indices."""
    if pa.types.is_boolean(present.type):
        return _are_truths(classes)
    words = set(spelled(present).to_pylist())
    if not all(map(_NUMBER.fullmatch, words)):
        return True
    if words and words <= set(classes):
        raise InputError(
            f"{where}: the labels may run {classes[0]}..{classes[-1]}, as the prediction columns' "
            f"names do, or 0..{len(classes) - 1}, by their places. List each column's label, as in "
            f"'data.classes=[{','.join(classes[:12])}]'."
        )
    return False


def _are_truths(classes: list[str]) -> bool:
    return {name.lower() for name in classes} == set(_TRUTHS)


def folded(words: pa.Array) -> pa.Array:
    """Put words in lower case, and strip their spaces, whether plain or a tokenizer's marks."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_ltrim(words, "Ġ▁")))


def mind_their_spelling(labels: pa.Array) -> bool:
    """Whether spaces or letter case matter in these distinct labels, as among a text's tokens."""
    are_spaced = pc.not_equal(pc.utf8_lower(labels), folded(labels))
    return bool(pc.any(are_spaced).as_py()) or len(pc.unique(folded(labels))) < len(labels)
