"""A language model's confidence, worked out from its replies. One with none is unanswered."""

import dataclasses
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes, Floats, Mask
from calsweep.core.errors import FIX_OR_DROP
from calsweep.core.lazy import Tensor
from calsweep.core.settings import Data
from calsweep.data.kinds.confidence import OF_OUTCOMES, Confidence
from calsweep.data.kinds.labels import Columns, RowFilter, folded
from calsweep.data.kinds.logprobs import SLACK, Logprob
from calsweep.data.kinds.statements import Statements
from calsweep.io.read import types
from calsweep.io.read.columns import as_mask, encode, floats, missing, spelled
from calsweep.io.read.samples import ANSWER_LISTS, LOGPROB_LISTS
from calsweep.io.read.source import Source
from calsweep.io.read.tokens import NOT_LISTED


class Prose(Confidence):
    """A reply that states its confidence, as in "I am 85% sure"."""

    name = "prose"
    settings = *Confidence.settings, "confidence_pattern"
    when_unanswered = "a reply states no confidence, or two that differ"

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        # The scale is that of bare numbers alone, so it is applied as they are read.
        super().__init__(source, columns, dataclasses.replace(data, scale=None))
        self._scale = data.scale
        takes_bare = bool(re.search("(?i)conf|certain", columns[0]))
        self._statements = Statements(data.confidence_pattern, data.scale, takes_bare)

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return list(kinds) == [pa.string()]

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        return [pa.array(self._statements.in_replies(stored[0]))]

    def lacks_confidence(self, columns: Columns) -> Mask:
        return np.isnan(self._statements.in_replies(columns[self.columns[0]]))

    def _complaint(self, row: Tensor) -> str:
        if self._scale:
            return f"the stated confidence is outside data.scale={self._scale}. {FIX_OR_DROP}"
        return (
            f"the stated confidence {float(row):.6g} has no %, and is outside [0, 1]. Set "
            "data.scale to the ends of the scale that was asked for, as in 'data.scale=[0,100]'."
        )


class TokenLogprobs(Logprob):
    """The logprobs of an answer's tokens, whose sum or mean is taken as the answer's."""

    name = role = "token_logprobs"
    settings: ClassVar[tuple[str, ...]] = *OF_OUTCOMES, "sequence"
    demand = "a list of logprobs"
    when_unanswered = "no token is listed"

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return list(kinds) == [types.plain(LOGPROB_LISTS)]

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        lengths, logprobs = _lengths(stored[0]), floats(stored[0].flatten())
        logprobs[logprobs > SLACK] = np.nan
        logprobs[logprobs <= NOT_LISTED] = -np.inf
        totals = np.bincount(
            np.arange(len(lengths)).repeat(lengths), logprobs.clip(max=0), len(lengths)
        )
        parts = lengths.clip(1) if self.data.sequence == "mean" else 1
        return [pa.array(np.where(lengths > 0, totals / parts, np.nan))]

    def lacks_confidence(self, columns: Columns) -> Mask:
        return np.asarray(_lengths(columns[self.columns[0]]) == 0)

    def explain(self, row: Tensor) -> str:
        return f"a token's value is null, NaN or above 0, so it is no logprob. {FIX_OR_DROP}"


class Answers(Confidence):
    """Sampled answers. The commonest is the model's, and its share the confidence."""

    name = role = "answers"
    settings, answer_name = (), "top_answer"
    demand = "a list of answers"
    when_unanswered = "the list of answers is null or empty"

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return list(kinds) == [types.plain(ANSWER_LISTS)]

    @property
    def label_columns(self) -> dict[str, str]:
        return {"data.label": self.data.label, "data.answers": self.columns[0]}

    @property
    def answer_column(self) -> str:
        return self.columns[0]

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        return [pa.array(_commonest(stored[0])[1])]

    def answers(self, stored: list[pa.Array]) -> pa.Array:
        return _commonest(stored[0])[0]

    def lacks_confidence(self, columns: Columns) -> Mask:
        return np.asarray(_lengths(columns[self.columns[0]]) == 0)

    def has_unclear_labels(self, source: Source) -> bool:
        return True

    def _answers_in(self, columns: Columns) -> pa.Array:
        return self._compared(self.answers([columns[self.columns[0]]]))

    def read_labels(self, columns: Columns, rows: RowFilter) -> Codes:
        name = self.data.label
        self._filter_labels(columns[name], name, rows)
        rows.reject(missing(columns[name]), name, "the value is null or NaN.")
        said, (codes, labels) = self._answers_in(columns), encode(columns[name])
        labels = self._compared(pc.utf8_trim_whitespace(spelled(labels)))
        is_label = pc.equal(said, labels.take(codes))
        return (as_mask(is_label) & as_mask(pc.not_equal(said, ""))).astype(np.int32)


def _commonest(lists: pa.Array) -> tuple[pa.Array, Floats]:
    """Find each row's commonest answer, the first seen on a tie, and its share, or NaN.

    Spellings that differ in spaces or letter case vote together, and the commonest is given. The
    labels have no say in that, as a confidence must be the same where there are none.
    """
    lengths, (stored, distinct) = _lengths(lists), encode(lists.flatten())
    of_stored, spellings = encode(pc.utf8_trim_whitespace(spelled(distinct).fill_null("")))
    rows, spelling = np.arange(len(lists)).repeat(lengths), of_stored.take(stored)
    firsts, votes = _firsts_and_counts(rows, encode(folded(spellings))[0].take(spelling))
    by_merit = np.lexsort((-_firsts_and_counts(rows, spelling)[1], firsts, -votes, rows))
    is_filled = lengths > 0
    winners = by_merit[(lengths.cumsum() - lengths)[is_filled]]
    best, share = np.zeros(len(lists), np.int64), np.full(len(lists), np.nan)
    best[is_filled], share[is_filled] = spelling[winners], votes[winners] / lengths[is_filled]
    return spellings.take(pa.array(best, mask=~is_filled)), share


def _firsts_and_counts(rows: np.ndarray, codes: Codes) -> tuple[np.ndarray, np.ndarray]:
    """Give for each item the place of the first like it in its row, and how many there are."""
    pairs = rows * (int(codes.max(initial=0)) + 1) + codes
    _, firsts, pair, counts = np.unique(
        pairs, return_index=True, return_inverse=True, return_counts=True
    )
    return firsts[pair], counts[pair]


def _lengths(lists: pa.Array) -> npt.NDArray[np.integer]:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())
