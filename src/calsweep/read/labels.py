"""Labels as class numbers. For a confidence, the label is 1 where the model was right."""

import re
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.config.schema import Data
from calsweep.errors import InputError, listing
from calsweep.read import types
from calsweep.read.coded import Codes, encode, text_of, texts
from calsweep.read.formats import TRUTH_WORDS
from calsweep.read.layout import Layout
from calsweep.read.screen import Mask, RowFilter, bad_row

_TRUTHS = {"false": 0.0, "true": 1.0}
_NUMBER = re.compile(r"\s*[+-]?[0-9]+(\.[0-9]*)?\s*")


def label_columns(layout: Layout, data: Data) -> dict[str, str]:
    """The columns that the labels come from, by the settings that name them."""
    if layout.content == "nothing":
        return {}
    if layout.role != "confidence":
        return {"data.label": data.label}
    if data.prediction:
        return {"data.label": data.label, "data.prediction": data.prediction}
    return {"data.correct": data.correct}


def read_labels(
    columns: Mapping[str, pa.ChunkedArray], layout: Layout, data: Data, screen: RowFilter
) -> Codes:
    """One label a row. Whether it is below the number of classes is checked beside the logits."""
    if not (name := next(iter(label_columns(layout, data).values()), None)):
        return np.zeros(screen.source.rows, np.int32)
    column = columns[name]
    screen.reject(_nulls(column), name, lambda _: "the label is null.")
    if layout.role == "confidence" and data.prediction:
        screen.ignore(equals(column, data.ignore_label))
        return _agreement(columns, data.prediction, name, screen)
    named = [text_of(label) for label in data.classes] if data.classes else layout.class_names
    if text_of(data.ignore_label) not in (named or []):
        screen.ignore(equals(column, data.ignore_label))
    if named and (data.classes or _are_named(column, name, named, screen)):
        return _by_name(column, name, named, screen)

    if layout.role == "confidence":
        return _successes(column, name, data.pass_mark, screen).astype(np.int32)
    numbers = _numbers(column, is_binary=not layout.is_vector)
    if not (types.is_number(column.type) or pa.types.is_boolean(column.type)):
        _refuse_words(np.isnan(numbers), column, name, screen)
    bad = ~((numbers > -(2**31)) & (numbers < 2**31))
    if numbers.dtype.kind == "f":
        bad |= numbers != np.floor(numbers)
    screen.reject(
        bad, name, lambda row: f"the label {column[row].as_py()!r} is not a class's number."
    )
    return (np.where(bad, 0, numbers) if bad.any() else numbers).astype(np.int32)


def _successes(column: pa.ChunkedArray, name: str, mark: float | None, screen: RowFilter) -> Mask:
    numbers = _numbers(column)

    def complaint(row: int) -> str:
        is_reward = np.isfinite(numbers[row])
        way_out = " To count a reward from some level as a success, set data.pass_mark=1 or less."
        demand = "true, false, 0 or 1" if mark is None else "a number"
        return f"the label {column[row].as_py()!r} is not {demand}.{way_out * bool(is_reward)}"

    if mark is None:
        screen.reject((numbers != 0) & (numbers != 1), name, complaint)
        return np.asarray(numbers == 1)
    screen.reject(~np.isfinite(numbers), name, complaint)
    is_narrow = pa.types.is_floating(column.type)  # float32's 0.7 meets a mark of 0.7
    return np.asarray(numbers >= (column.type.to_pandas_dtype()(mark) if is_narrow else mark))


def read_flags(column: pa.ChunkedArray, name: str, screen: RowFilter) -> Mask:
    numbers = _numbers(column)
    screen.reject(_nulls(column), name, lambda _: "the value is null.")
    screen.reject(
        (numbers != 0) & (numbers != 1),
        name,
        lambda row: f"{column[row].as_py()!r} is not true, false, 0 or 1.",
    )
    return np.asarray(numbers == 1)


def equals(column: pa.ChunkedArray, value: object) -> Mask:
    """Where a column holds a setting's value, whichever types the two have."""
    if value is None:
        return np.zeros(len(column), np.bool_)
    if pa.types.is_integer(column.type) and type(value) is int:
        is_equal = np.concatenate([_filled(chunk) == value for chunk in column.chunks])
        return is_equal & ~_nulls(column) if column.null_count else is_equal
    if pa.types.is_boolean(column.type) and type(value) is int:
        return np.zeros(len(column), np.bool_)
    coded = encode(column)
    wanted = text_of(value).lower() if pa.types.is_boolean(column.type) else text_of(value)
    return _as_mask(pc.equal(spelled(coded.values), wanted)).take(coded.codes)


def spelled(values: pa.Array) -> pa.Array:
    """Labels as text, in which equal numbers look alike: 1.0 is 1, and -0.0 is 0."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        numbers = (number and float(number) for number in values.to_pylist())
        spelled = [None if n is None else str(int(n)) if n % 1 == 0 else str(n) for n in numbers]
        return pa.array(spelled, pa.large_string())
    return pc.replace_substring_regex(texts(values), r"^(-?[0-9]+)\.0*$", r"\1")


def _filled(integers: pa.Array | pa.ChunkedArray) -> npt.NDArray[np.integer]:
    return np.asarray((integers.fill_null(0) if integers.null_count else integers).to_numpy())


def _as_mask(truths: pa.Array | pa.ChunkedArray) -> Mask:
    return np.asarray(truths.fill_null(False).to_numpy(zero_copy_only=False))


def _nulls(column: pa.ChunkedArray) -> Mask:
    return _as_mask(column.is_null()) if column.null_count else np.zeros(len(column), np.bool_)


def missing(column: pa.ChunkedArray) -> Mask:
    """Null, or the NaN that pandas writes for it."""
    is_float = pa.types.is_floating(column.type)
    return _as_mask(column.is_null(nan_is_null=True)) if is_float else _nulls(column)


def _are_named(column: pa.ChunkedArray, name: str, classes: list[str], screen: RowFilter) -> bool:
    """Whether labels are what the prediction columns are named after, and not their places."""
    codes, values = encode(column)
    present = set(spelled(values).take(np.unique(codes[screen.kept])).to_pylist())
    if pa.types.is_boolean(column.type):
        return {each.lower() for each in classes} == set(_TRUTHS)
    if not all(map(_NUMBER.fullmatch, present)):
        return True
    if present and present <= set(classes):
        first, last = classes[0], classes[-1]
        raise InputError(
            f"{screen.source.name}, column {name!r}: the labels may run {first}..{last}, as the "
            f"prediction columns' names do, or 0..{len(classes) - 1}, by their places. List each "
            f"column's label, as in 'data.classes=[{','.join(classes[:12])}]'."
        )
    return False


def _by_name(column: pa.ChunkedArray, name: str, classes: list[str], screen: RowFilter) -> Codes:
    coded = encode(column)
    words, wanted = spelled(coded.values), spelled(pa.array(classes))
    if {each.lower() for each in classes} == set(_TRUTHS):
        # YAML reads no and yes as truths too, and Hydra reads them in any case.
        words, wanted = pc.utf8_lower(words), pc.utf8_lower(wanted)
        for word, truth in ("^yes$", "true"), ("^no$", "false"):
            words = pc.replace_substring_regex(words, word, truth)
    numbers = pc.index_in(words, wanted)
    labels: Codes = numbers.fill_null(-1).to_numpy().take(coded.codes)
    screen.reject(
        labels < 0,
        name,
        lambda row: (
            f"the label {column[row].as_py()!r} is not among the classes, {listing(classes)}. "
            "Check data.classes."
        ),
    )
    return labels


def _numbers(
    column: pa.ChunkedArray, is_binary: bool = True
) -> npt.NDArray[np.integer | np.floating]:
    """NaN for a word that is no number and no truth. Among classes, yes need not be the second."""
    if pa.types.is_integer(column.type):
        return _filled(column)
    if pa.types.is_boolean(column.type) and not column.null_count:
        return np.asarray(column.to_numpy()).view(np.int8)
    if types.is_number(column.type) or pa.types.is_boolean(column.type):
        return np.asarray(column.cast(pa.float64()).to_numpy())
    coded = encode(column)
    words = [word or "" for word in texts(coded.values).to_pylist()]
    truths = TRUTH_WORDS if is_binary else _TRUTHS
    read = [float(w) if _NUMBER.fullmatch(w) else truths.get(w.lower(), np.nan) for w in words]
    return np.asarray(np.array(read).take(coded.codes))


def _refuse_words(is_word: Mask, column: pa.ChunkedArray, name: str, screen: RowFilter) -> None:
    """A few stray words are bad rows. Labels that are mostly words need data.classes."""
    unread = is_word & screen.kept
    if 2 * unread.sum() > screen.kept.sum():
        row = int(unread.argmax())
        raise bad_row(
            screen.source,
            name,
            row,
            f"the label {column[row].as_py()!r} is not a number. List the label of each class, "
            "in the order of the predictions, as in 'data.classes=[cat,dog]'.",
        )


def _agreement(
    columns: Mapping[str, pa.ChunkedArray], prediction: str, label: str, screen: RowFilter
) -> Codes:
    sides = [columns[prediction], columns[label]]
    for name, side in zip((prediction, label), sides, strict=True):
        screen.reject(missing(side), name, lambda _: "the value is null or NaN.")
    numeric = [types.is_number(side.type) or pa.types.is_boolean(side.type) for side in sides]
    if numeric[0] != numeric[1]:
        kinds = " and ".join(str(types.plain(side.type)) for side in sides)
        raise InputError(
            f"{screen.source.name}: columns {prediction!r} and {label!r} are {kinds}, and cannot "
            "be compared. Store both as numbers or both as text."
        )
    coded = [encode(side.cast(pa.int8()) if side.type == pa.bool_() else side) for side in sides]
    shared = pc.unique(pa.concat_arrays([spelled(side.values) for side in coded]))
    spellings = [
        pc.index_in(spelled(values), shared).to_numpy().take(codes) for codes, values in coded
    ]
    correct = np.asarray(spellings[0] == spellings[1])
    if not np.isin(spellings[0], spellings[1]).any():
        screen.source.warnings.append(
            f"No value of column {prediction!r} occurs in {label!r}, so every row counts as wrong."
        )
    return correct.astype(np.int32)
