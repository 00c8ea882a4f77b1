"""Parse text cells as numbers, lists of numbers, booleans and names."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.errors import FIX_OR_DROP
from calsweep.core.needs import Use
from calsweep.io.read.formats.format import ColumnType
from calsweep.io.read.source import SET_MEMBERS
from calsweep.io.read.uses import ColumnUses

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N"]
NO_NUMBER = [*MISSING, "None", "na", "Na", "Null"]  # in text columns, these four are words
_NO_GROUP = [word for word in MISSING if word != "NA"]  # NA is also a region, and a country
_FALSE, _TRUE = ("false", "no", "n", "f"), ("true", "yes", "y", "t")
TRUTH_WORDS = dict.fromkeys(_FALSE, 0.0) | dict.fromkeys(_TRUE, 1.0)

_TRUTHS = ["true", "false"]
_FEW_NAMES = 1000  # more are ids, in which letter case often matters
_MOST_REMEMBERED = 10_000  # distinct words of a column that may be floats
_TEXT = pa.dictionary(pa.int32(), pa.large_string())
_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"
# As Python prints a number, or with an exponent as numpy.savetxt and spreadsheets do.
_AS_PRINTED = (
    r"^-?((0|[1-9][0-9]{0,14})([.,](0|[0-9]*[1-9]))?([eE][-+][0-9]+)?|"
    r"[0-9][.,][0-9]+[eE][-+][0-9]+)$"
)
_EXPONENT = r"([eE][+-]?\d+)?"
_WITH_COMMA = rf"^[+-]?(\d*|[1-9]\d{{0,2}}([. ']\d{{3}})+)(,\d+)?{_EXPONENT}$"
_WITH_POINT = rf"^[+-]?(\d*|[1-9]\d{{0,2}}([, ']\d{{3}})+)(\.\d*)?{_EXPONENT}$"
# One number in parentheses is no list: spreadsheets write a negative one so.
_IN_PARENTHESES = r"^\(\s*(\d*\.?\d+|[1-9]\d{0,2}(,\d{3})+\.\d+)\s*\)$"
_NESTED = r"^\[\s*(?:[\w.]+\()?\["
_WRAPPED = r"^(?:\w+\.)*(?:tensor|array)\((\[[^\]]*\]+|[^,()]*)(?:,.*)?\)$"


class BadCellError(Exception):
    """An unreadable cell. Its arguments are the column, the batch's row and the complaint."""


class Spelling(NamedTuple):
    """Reads numbers such as 0,85 and 85% and 1,234.5, and lists of them in one cell."""

    marks: frozenset[str]  # the decimal marks that the file is seen to use
    uses: ColumnUses

    @classmethod
    def of(
        cls, columns: Sequence[pa.ChunkedArray], default: frozenset[str], uses: ColumnUses
    ) -> Self:
        marks = set()
        for column in columns:
            words = _tidy(pl.Series(column)).str.strip_chars_end("% ")
            comma, point = words.str.contains(_WITH_COMMA), words.str.contains(_WITH_POINT)
            marks |= {","} if (comma & ~point).any() else set()
            marks |= {"."} if (point & ~comma).any() else set()
        return cls(frozenset(marks) or default, uses)

    def read(self, words: pl.Series, percent: float | None = 0.01) -> pl.Series:
        """Parse numbers, with null for a bad or ambiguous one. `percent` is the value of 1%."""
        words = _tidy(words)
        is_percent, bare = words.str.ends_with("%"), words.str.strip_suffix("%").str.strip_chars()
        comma, point = bare.str.contains(_WITH_COMMA), bare.str.contains(_WITH_POINT)
        # 1,234 is ambiguous without a known decimal mark; 1.234 only if the file has commas.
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

    def numbers(self, words: pa.Array, column: str, *, is_first: bool) -> pa.Array:
        """Parse cells as floats, or for predictions as lists of them too. Refuse anything else."""
        is_prediction = self.uses.use_of(column) == "prediction"
        if "," not in self.marks:
            with contextlib.suppress(pa.ArrowInvalid):
                return _plain_numbers(words)
        lists = _plain_lists(words) if is_prediction else None
        if lists is not None:
            return lists
        cells = _with_nulls(_tidy(pl.Series(words)))
        if cells.null_count() == len(cells):
            return pa.nulls(len(cells))
        if not is_prediction:
            cells = cells.str.to_lowercase().replace({"true": "1", "false": "0"})
        elif self.uses.has_flags(column):
            for number, words_for_it in ("1", "true|yes"), ("0", "false|no"):
                cells = cells.str.replace_all(rf"(?i)\b({words_for_it})\b", number)
        if is_prediction and cells.str.contains(r"^[a-z.]*\(").any():
            cells = cells.str.replace_all(r"\s+", " ").str.replace(_WRAPPED, "${1}")
        scale = self.uses.scale if is_prediction else None
        # The majority decides between lists and numbers. On a tie, the first cell does.
        filled = cells.drop_nulls()
        are_lists = filled.str.contains(r"^[\[({]") & ~filled.str.contains(_IN_PARENTHESES)
        if is_prediction and 2 * are_lists.sum() + are_lists[0] > len(are_lists):
            is_nested = self.uses.has_members_in(column) and cells.str.contains(_NESTED).any()
            numbers = _lists_of_lists(cells) if is_nested else _lists(cells)
        else:
            numbers = self.read(cells, 0.01 if not scale else 1 if scale == [0, 100] else None)
        is_bad = numbers.is_null() & cells.is_not_null()
        # A first batch of nothing but bad cells is a wrong setting, which dropping would hide.
        is_dropped = is_prediction and self.uses.drops and (numbers.count() or not is_first)
        if is_bad.any() and not is_dropped:
            row = int(is_bad.arg_true()[0])
            raise BadCellError(column, row, self._complaint(cells[row], column))
        return numbers.to_arrow()

    def _complaint(self, word: str, column: str) -> str:
        is_prediction = self.uses.use_of(column) == "prediction"
        shown = repr(word if len(word) < 60 else f"{word[:57]}...")
        if "..." in word and word.startswith("["):
            return f"the list {shown} was shortened when it was printed. Save it with tolist()."
        if re.match(_IN_PARENTHESES, word):
            return (
                f"{shown} is in parentheses, as a spreadsheet may write a negative number. Save "
                "the file with plain numbers and minus signs."
            )
        if column == self.uses.confidence and " " in word and self.uses.is_prose([word]):
            return (
                f"{shown} is text, and most of the first rows are numbers. Write all rows alike, "
                f"or to read them all as text, set data.confidence_pattern. {FIX_OR_DROP}"
            )
        if word.endswith("%") and is_prediction and self.uses.scale:
            return f"{shown} is a percentage, which needs no data.scale. Leave that out."
        bare = word.rstrip("% ")
        if {".", ","} & set(bare) and re.match(_WITH_COMMA, bare) and re.match(_WITH_POINT, bare):
            way_out = "Save the file with decimal points, and no marks for thousands."
            return f"the mark in {shown} may be a decimal one, or part thousands. {way_out}"
        if word.startswith('{"'):
            by_line = "write one row a line, as pandas does with lines=True"
            return f"{shown} is an object. Name a field in it after a dot, or {by_line}."
        if not is_prediction:
            return f"{shown} is not a number. Fix the row."
        if re.match(_NESTED, word) and not self.uses.has_members:
            return f"{shown} is not a number, or a flat list of numbers. {SET_MEMBERS}."
        return f"{shown} is not a number, or a flat list of numbers as in every row. {FIX_OR_DROP}"


def compact(words: pa.Array) -> pa.Array:
    """Store text of an undecided type losslessly, as integers or as a dictionary."""
    if not words.null_count and pc.all(pc.ascii_is_decimal(words)).as_py():
        is_padded = pc.and_(pc.starts_with(words, "0"), pc.greater(pc.binary_length(words), 1))
        if not pc.any(is_padded).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                return words.cast(pa.int64())
    return words.dictionary_encode()


class InferredType(ColumnType):
    """Infers whether a column of `compact` batches is boolean, integer, float or text.

    It stays text if a conversion would lose something, as for 007 or 1.10. Each batch rules out the
    types that it does not fit.
    """

    def __init__(self, use: Use, spelling: Spelling) -> None:
        self._use, self._spelling = use, spelling
        self._is_digits, self._has_value = use not in ("text", "token"), False
        self._candidates = [pa.bool_(), pa.int64(), pa.float64()] if self._is_digits else []
        self._missing = _NO_GROUP if use == "group" else MISSING
        self._is_missing = use not in ("other", "token")
        self._seen: dict[str, None] = {}  # the first distinct words

    def observe(self, values: pa.Array) -> bool:
        most = _FEW_NAMES if self._use in ("name", "group") else 0
        if pa.float64() in self._candidates:
            most = _MOST_REMEMBERED
        self._is_digits &= values.type == pa.int64()
        if self._is_digits and len(self._seen) >= most:
            values = pa.array([pc.max(values)])  # if the largest fits a type, they all do
        raw = _distinct_words(values)[0]
        if len(raw) <= len(self._seen) and all(word in self._seen for word in raw):
            return True  # as in most batches of a column with few values
        if len(self._seen) < most:
            self._seen |= dict.fromkeys(raw.head(most).to_list())
        words = _unquoted(raw)
        self._is_missing &= bool(words.is_in(self._missing).fill_null(True).all())
        if not self._candidates:
            return True
        present = words.filter(~words.is_in(NO_NUMBER))
        if len(present):
            self._has_value = True
            self._candidates = [kind for kind in self._candidates if self._fits(kind, present)]
        return True

    def _fits(self, kind: pa.DataType, words: pl.Series) -> bool:
        if kind == pa.bool_():
            return words.str.to_lowercase().is_in(_TRUTHS).all()
        is_integer = words.str.contains(_INTEGER).all()
        if kind == pa.int64():
            return is_integer
        if not words.str.contains(_AS_PRINTED).all():
            return False
        if is_integer and pa.int64() in self._candidates:
            return True
        # Two words must not become one number, as 1 and 1.0 would.
        earlier = _with_nulls(_unquoted(pl.Series(list(self._seen), dtype=pl.String)))
        words = pl.concat([words, earlier.drop_nulls()]).unique()
        return self._spelling.read(words).drop_nulls().n_unique() == len(words)

    @functools.cached_property
    def type(self) -> pa.DataType:
        if self._is_digits:
            return pa.int64() if self._has_value else pa.null()
        if self._is_missing:
            return pa.null()
        return self._candidates[0] if self._candidates and self._has_value else _TEXT

    def convert(self, values: pa.Array) -> pa.Array:
        if self.type == pa.null():
            return pa.nulls(len(values))
        if self.type == values.type == pa.int64():
            return values
        raw, indices = _distinct_words(values)
        if self.type == _TEXT:
            return self._as_text(raw).to_arrow().dictionary_encode().cast(_TEXT).take(indices)
        words = _with_nulls(_unquoted(raw))
        if self.type == pa.bool_():
            typed = words.str.to_lowercase() == "true"
        elif self.type == pa.int64():
            typed = words.cast(pl.Int64, strict=False)
        else:
            typed = self._spelling.read(words)
        return typed.to_arrow().take(indices)

    def _as_text(self, raw: pl.Series) -> pl.Series:
        if self._use == "other":
            return raw
        if self._use == "token":
            return _with_nulls(raw, [""])
        words = _with_nulls(_unquoted(raw), self._missing)
        if self._use != "text":
            return words
        # Answers are compared with labels, which a spreadsheet may have turned into TRUE.
        lower = words.str.to_lowercase()
        return lower.zip_with(lower.is_in(_TRUTHS).fill_null(False), words)

    def doubts(self) -> list[str]:
        is_names = self.type == _TEXT and self._use in ("name", "group")
        if is_names and len(self._seen) < _FEW_NAMES:
            names: dict[str, str] = {}
            for name in self._as_text(pl.Series(list(self._seen), dtype=pl.String)).drop_nulls():
                normal = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
                other = names.setdefault(normal, name)
                if other != name and normal not in TRUTH_WORDS:
                    return [f"{other!a} and {name!a} count as two values"]
        return []


def _distinct_words(values: pa.Array) -> tuple[pl.Series, pa.Array]:
    """The distinct words of a `compact` batch, and every row's index into them."""
    coded = values.dictionary_encode()
    return pl.Series(coded.dictionary).cast(pl.String), coded.indices


def without_blanks(words: pa.Array) -> pa.Array:
    """Make null the cells that are empty, or a word such as NA."""
    return pc.if_else(pc.is_in(words, pa.array(NO_NUMBER)), None, words)


def _plain_numbers(words: pa.Array) -> pa.Array:
    """Parse cells that are all plain numbers or missing, quickly, or raise ArrowInvalid."""
    with contextlib.suppress(pa.ArrowInvalid):
        if not words.null_count:
            return words.cast(pa.float64())
    present = without_blanks(words)
    return pa.nulls(len(words)) if present.null_count == len(words) else present.cast(pa.float64())


def _plain_lists(words: pa.Array) -> pa.Array | None:
    """Parse JSON lists of numbers, quickly. None if any cell is something else."""
    is_list = pc.and_(pc.starts_with(words, "["), pc.ends_with(words, "]"))
    if not words.null_count and pc.all(is_list).as_py():
        inner = pc.binary_slice(words.cast(pa.large_binary()), 1, -1).cast(pa.large_string())
        items = pc.split_pattern(inner, ",")
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = pc.ascii_trim_whitespace(items.flatten()).cast(pa.float64())
            return pa.LargeListArray.from_arrays(items.offsets.cast(pa.int64()), numbers)
    return None


def _unquoted(words: pl.Series) -> pl.Series:
    """Trim words, and remove the quotes that the parser leaves on after a space."""
    return words.str.replace(r'^\s+"([^"]*)"\s*$', "${1}").str.strip_chars()


def _with_nulls(words: pl.Series, missing: list[str] = NO_NUMBER) -> pl.Series:
    return words.set(words.is_in(missing), None)


def _tidy(words: pl.Series) -> pl.Series:
    return _unquoted(words).str.replace_many(["−", "\u00a0", "\u202f"], ["-", " ", " "])


def _lists(cells: pl.Series) -> pl.Series:
    """Parse lists as JSON, Python, numpy and SQL print them. Null for any other cell."""
    bare = cells.str.replace_all(r"(?:np\.float\d+|tensor)\(([^()]*)\)", "${1}")
    bare = bare.str.replace(r"^\[\s*(\[[^\[\]]*\])\s*\]$", "${1}")  # a batch of one row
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
    frame = pl.select(numbers=numbers)
    is_whole = pl.col("numbers").list.len() == pl.col("numbers").list.drop_nulls().list.len()
    return frame.select(pl.when(is_whole).then("numbers")).to_series()


def _lists_of_lists(cells: pl.Series) -> pl.Series:
    """Parse lists of what `_lists` takes. Null for any other cell."""
    inner = cells.str.extract_all(r"\[[^\[\]]*\]")
    rest = cells.str.replace_all(r"(?:[\w.]+\()?\[[^\[\]]*\](?:[^()\[\]]*\))?", "")
    frame = pl.DataFrame({"list": inner}).with_row_index().explode("list")
    frame = frame.with_columns(list=_lists(frame["list"]))
    is_whole = pl.col("list").is_not_null().all().alias("is_whole")
    rows = frame.group_by("index", maintain_order=True).agg("list", is_whole)
    is_nested = rest.str.contains(r"^\[[\s,]*\]$")
    return rows.select(pl.when(pl.col("is_whole") & is_nested).then("list")).to_series()
