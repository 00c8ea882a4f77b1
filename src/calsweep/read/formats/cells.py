"""The type of a column of text. It follows from the column's use and from all of its rows."""

import contextlib
import unicodedata

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.config.schema import Use
from calsweep.read import types
from calsweep.read.coded import encode
from calsweep.read.formats.numbers import MISSING, NO_NUMBER, Spelling, unquoted
from calsweep.read.labels import TRUTH_WORDS

_AS_PRINTED = r"^-?(0|[1-9][0-9]{0,14})([.,](0|[0-9]*[1-9]))?([eE][-+][0-9]+)?$"
_TRUTHS = ["true", "false"]
_FEW_NAMES = 1000  # more are ids, in which letter case often matters


def convert(words: pa.Array, column: str, cell: Use | None, spelling: Spelling) -> pa.Array:
    """One batch: in its final type, or in a compact one from which `settle` gets its text back."""
    if cell in ("prediction", "number"):
        return spelling.numbers(words, column, cell == "prediction")
    if not words.null_count and pc.all(pc.ascii_is_decimal(words)).as_py():
        is_padded = pc.and_(pc.starts_with(words, "0"), pc.greater(pc.binary_length(words), 1))
        if not pc.any(is_padded).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                return words.cast(pa.int64())
    return words.dictionary_encode()


def settle(
    chunks: list[pa.Array], cell: Use, spelling: Spelling
) -> tuple[list[pa.Array], list[str]]:
    """All batches in one type, and what the user may not have meant."""
    if cell != "text" and all(chunk.type == pa.int64() for chunk in chunks):
        return chunks, []
    codes, values = encode(types.joined(chunks, pa.string()))
    stored = pl.Series(values)
    words = unquoted(stored)
    if cell != "other" and words.is_in(MISSING).all():
        return [pa.nulls(len(codes))], []
    if cell != "text" and (typed := _typed(words, spelling)) is not None:
        return [typed.to_arrow().take(codes)], []
    doubts = []
    if cell != "other":
        is_missing, lower = words.is_in(MISSING).fill_null(False), words.str.to_lowercase()
        lost = words.filter(is_missing & (words != ""))
        doubts += [f"{word!r} is read as missing" for word in lost[:1]]
        # Answers are compared with labels, which a spreadsheet may have turned into TRUE.
        words = lower.zip_with(lower.is_in(_TRUTHS), words) if cell == "text" else words
        stored = words.set(is_missing, None)
        doubts += _look_alikes(stored) if cell == "name" and len(stored) < _FEW_NAMES else []
    indices = pa.array(codes, mask=stored.is_null().to_numpy()[codes])
    return [pa.DictionaryArray.from_arrays(indices, stored.fill_null("").to_arrow())], doubts


def _look_alikes(names: pl.Series) -> list[str]:
    seen: dict[str, str] = {}
    for name in names.drop_nulls():
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := seen.setdefault(folded, name)) != name and folded not in TRUTH_WORDS:
            return [f"{other!a} and {name!a} count as two values"]
    return []


def _typed(words: pl.Series, spelling: Spelling) -> pl.Series | None:
    """Truths or numbers, unless that would lose something, as of 007 or 1.10."""
    words = words.replace(NO_NUMBER, [None] * len(NO_NUMBER))
    if not len(present := words.drop_nulls()):
        return None
    if present.str.to_lowercase().is_in(_TRUTHS).all():
        return words.str.to_lowercase() == "true"
    if present.str.contains(r"^(0|-?[1-9][0-9]{0,17})$").all():
        return words.cast(pl.Int64)
    if not present.str.contains(_AS_PRINTED).all():
        return None
    numbers = spelling.read(words)
    keeps_apart = numbers.drop_nulls().n_unique() == present.n_unique()
    return numbers if numbers.count() == len(present) and keeps_apart else None
