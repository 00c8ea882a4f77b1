"""Numbers as people write them: 0,85 and 85% and 1,234.5, and lists of them in one cell."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.errors import MEND_OR_DROP
from calsweep.read.uses import ColumnUses

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N"]
NO_NUMBER = [*MISSING, "None", "na", "Na", "Null"]  # which among words may be meant as words

_EXPONENT = r"([eE][+-]?\d+)?"
_WITH_COMMA = rf"^[+-]?(\d*|[1-9]\d{{0,2}}([. ']\d{{3}})+)(,\d+)?{_EXPONENT}$"
_WITH_POINT = rf"^[+-]?(\d*|[1-9]\d{{0,2}}([, ']\d{{3}})+)(\.\d*)?{_EXPONENT}$"
_WRAPPED = r"^(?:\w+\.)*(?:tensor|array)\((\[[^\]]*\]|[^,()]*)(?:,.*)?\)$"


class BadCellError(Exception):
    """Its arguments are the column, the row within the batch, and the complaint."""


class Spelling(NamedTuple):
    marks: frozenset[str]  # the decimal marks that the file is seen to use
    wanted: ColumnUses

    @classmethod
    def of(cls, columns: Sequence[pa.ChunkedArray], wanted: ColumnUses) -> Self:
        marks = set()
        for column in columns:
            words = _tidy(pl.Series(column)).str.strip_chars_end("% ")
            comma, point = words.str.contains(_WITH_COMMA), words.str.contains(_WITH_POINT)
            marks |= {","} if (comma & ~point).any() else set()
            marks |= {"."} if (point & ~comma).any() else set()
        return cls(frozenset(marks), wanted)

    def read(self, words: pl.Series, percent: float | None = 0.01) -> pl.Series:
        """Null for what is no number, or could be two. `percent` is what 1% stands for."""
        words = _tidy(words)
        is_percent, bare = words.str.ends_with("%"), words.str.strip_suffix("%").str.strip_chars()
        comma, point = bare.str.contains(_WITH_COMMA), bare.str.contains(_WITH_POINT)
        # 1,234 needs the file's word. 1.234 is as it looks, unless the file has decimal commas.
        is_unsure = comma & point & bare.str.contains("[.,]")
        if self.marks == {","}:
            is_unsure &= bare.str.contains(".", literal=True)
        elif "," not in self.marks:
            is_unsure &= bare.str.contains(",", literal=True) & (not self.marks)
        plain = (
            pl.when(comma & (~point | (self.marks == {","})))
            .then(bare.str.replace_all("[. ']", "").str.replace(",", ".", literal=True))
            .when(point)
            .then(bare.str.replace_all("[, ']", ""))
            .otherwise(bare)
        )
        # With an exponent, 85% is the float nearest to 0.85, and lies on a bin's edge as that does.
        scaled = pl.when(is_percent).then(plain + {0.01: "e-2", 1: "", None: "%"}[percent])
        number = scaled.otherwise(plain).cast(pl.Float64, strict=False)
        return pl.select(pl.when(~is_unsure).then(number)).to_series()

    def numbers(self, words: pa.Array, column: str, is_prediction: bool) -> pa.Array:
        """Floats, or for predictions lists of them too. Anything else is refused."""
        if "," not in self.marks:
            with contextlib.suppress(pa.ArrowInvalid):
                return _plain_numbers(words)
        if is_prediction and (lists := _plain_lists(words)) is not None:
            return lists
        cells = _tidy(pl.Series(words)).replace(NO_NUMBER, [None] * len(NO_NUMBER))
        if cells.null_count() == len(cells):
            return pa.nulls(len(cells))
        if not is_prediction:
            cells = cells.str.to_lowercase().replace({"true": "1", "false": "0"})
        elif cells.str.contains(r"^[a-z.]*\(").any():
            cells = cells.str.replace_all(r"\s+", " ").str.replace(_WRAPPED, "${1}")
        scale = self.wanted.scale if is_prediction else None
        if is_prediction and cells.str.contains(r"^[\[({]").any():
            found = _lists(cells)
        else:
            found = self.read(cells, 0.01 if not scale else 1 if scale == [0, 100] else None)
        is_bad = found.is_null() & cells.is_not_null()
        # A whole batch of bad cells is a wrong setting, which dropping would hide.
        is_dropped = is_prediction and self.wanted.drops and found.count()
        if is_bad.any() and not is_dropped:
            row = int(is_bad.arg_true()[0])
            raise BadCellError(column, row, self._complaint(cells[row], is_prediction))
        return found.to_arrow()

    def _complaint(self, word: str, is_prediction: bool) -> str:
        shown = repr(word if len(word) < 60 else f"{word[:57]}...")
        if "..." in word and word.startswith("["):
            return f"the list {shown} was shortened when it was printed. Save it with tolist()."
        if word.endswith("%") and is_prediction and self.wanted.scale:
            return f"{shown} is a percentage, which needs no data.scale. Leave that out."
        bare = word.rstrip("% ")
        if {".", ","} & set(bare) and re.match(_WITH_COMMA, bare) and re.match(_WITH_POINT, bare):
            return (
                f"the mark in {shown} may be a decimal one, or part thousands. Save the file with "
                "decimal points, and no marks for thousands."
            )
        if word.startswith('{"'):
            return f"{shown} is an object. Write one row a line, as pandas does with lines=True."
        if not is_prediction:
            return f"{shown} is not a number. Mend the row."
        return f"{shown} is not a number, or a flat list of numbers as in every row. {MEND_OR_DROP}"


def _plain_numbers(words: pa.Array) -> pa.Array:
    """The fast way, which raises for anything but numbers as programs write them, and blanks."""
    with contextlib.suppress(pa.ArrowInvalid):
        if not words.null_count:
            return words.cast(pa.float64())
    present = pc.if_else(pc.is_in(words, pa.array(NO_NUMBER)), None, words)
    return pa.nulls(len(words)) if present.null_count == len(words) else present.cast(pa.float64())


def _plain_lists(words: pa.Array) -> pa.Array | None:
    """The fast way for lists as JSON writes them."""
    is_list = pc.and_(pc.starts_with(words, "["), pc.ends_with(words, "]"))
    if not words.null_count and pc.all(is_list).as_py():
        inner = pc.binary_slice(words.cast(pa.large_binary()), 1, -1).cast(pa.large_string())
        items = pc.split_pattern(inner, ",")
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = pc.ascii_trim_whitespace(items.flatten()).cast(pa.float64())
            return pa.LargeListArray.from_arrays(items.offsets.cast(pa.int64()), numbers)
    return None


def unquoted(words: pl.Series) -> pl.Series:
    """Trimmed. After a space, the parser leaves a cell's quotes on."""
    return words.str.replace(r'^\s+"([^"]*)"\s*$', "${1}").str.strip_chars()


def _tidy(words: pl.Series) -> pl.Series:
    return unquoted(words).str.replace_many(["−", "\u00a0", "\u202f"], ["-", " ", " "])


def _lists(cells: pl.Series) -> pl.Series:
    """As JSON, Python, numpy and SQL print them. Null for any other cell."""
    bare = cells.str.replace_all(r"(?:np\.float\d+|tensor)\(([^()]*)\)", "${1}")
    inner = bare.str.extract(r"(?s)^[\[({](.*)[\])}]$").str.strip_chars().str.strip_suffix(",")
    commas = (
        pl.when(inner.str.contains(";", literal=True))
        .then(inner.str.replace_many([",", ";"], [".", ","]))
        .when(inner.str.contains(",", literal=True))
        .then(inner)
        .otherwise(inner.str.replace_all(r"\s+", ","))
    )
    word = pl.element().str.strip_chars().str.strip_chars('"')
    known = pl.when(word.is_in(NO_NUMBER)).then(pl.lit("nan")).otherwise(word)
    numbers = commas.str.split(",").list.eval(known.cast(pl.Float64, strict=False))
    frame = pl.select(found=numbers)
    is_whole = pl.col("found").list.len() == pl.col("found").list.drop_nulls().list.len()
    return frame.select(pl.when(is_whole).then("found")).to_series()
