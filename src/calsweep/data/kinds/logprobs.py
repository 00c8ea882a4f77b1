"""A language model's log-probabilities: of its answer, or of its likeliest tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes, Floats, Mask
from calsweep.core.errors import FIX_OR_DROP, InputError, counted, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Data
from calsweep.data.kinds.confidence import OF_OUTCOMES, Confidence
from calsweep.data.kinds.kind import exact_edges
from calsweep.data.kinds.labels import Columns, RowFilter, folded
from calsweep.data.kinds.logits import Logits
from calsweep.data.kinds.misread import FEWEST_ROWS
from calsweep.io.read.columns import as_mask, floats, texts_by_row
from calsweep.io.read.source import Source
from calsweep.io.read.tokens import NOT_LISTED, TOKEN_LISTS
from calsweep.kernels.rows import Derivatives, Predictions, RowKeys, Scores

SLACK = 1e-4  # how far above 0 a logprob may be, from rounding
_MOST_MASS = 1.1  # of a row's tokens: logprobs that are printed with one decimal stay below it
_TOO_MUCH = (
    "the tokens' probabilities sum to more than 1. Give the log-probabilities of one position: "
    "not logits, probabilities, or the tokens of a whole reply."
)


class Logprob(Confidence):
    """An answer's logprob, prepared as [log(1 − p), log p] to keep precision near 1."""

    name = role = "logprob"
    settings: ClassVar[tuple[str, ...]] = (*OF_OUTCOMES, "absent")
    stores_logits = True

    @property
    def even_odds(self) -> float:
        return math.log(0.5)

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        logs = values.double()
        logs = logs.masked_fill(logs <= NOT_LISTED, -math.inf)
        logs = logs.clamp(max=0).masked_fill_(logs > SLACK, math.nan)
        return torch.stack([logs.expm1().abs_().log_(), logs], 1)

    def logits(self, prepared: Tensor) -> Tensor:
        return prepared if self.data.clip is None else prepared.clamp(min=self._least_log)

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared.exp()

    def stated_confidence(self, prepared: Tensor) -> None:  # type: ignore[override]
        return None

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        return self._as_logits(self.prepare(values))

    @property
    def is_fused(self) -> bool:
        return False

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        logs = predictions.values
        stated = self.score_logits(logs, keys, betas[:, :1])
        stated = stated._replace(confidence=logs[:, 1].exp()[None])  # which stays on its bin's edge
        if betas.shape[1] == 1:
            return stated
        return self._with_scaled(stated, self.logits(logs), keys, betas)

    def differentiate(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
        return super().differentiate(self._as_logits(self.logits(predictions.values)), keys, betas)

    def rounded_edges(self, bins: int) -> Tensor:
        return exact_edges(bins).log().to(self.dtype).double().exp()

    def _complaint(self, row: Tensor) -> str:
        return f"{float(row):.6g} is above 0, so it is no log-probability. {FIX_OR_DROP}"


class _Listed:
    """The listed tokens of a batch, flattened."""

    def __init__(self, lists: pa.Array) -> None:
        entries, self.size = lists.flatten(), len(lists)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        logprobs = floats(entries.field("logprob"))
        is_listed = logprobs > NOT_LISTED
        self.row = np.arange(self.size).repeat(lengths)[is_listed]
        self.token = entries.field("token").filter(is_listed).cast(pa.large_string())
        self.logprob = logprobs[is_listed]
        self.has_too_much = self._mass(np.True_) > _MOST_MASS

    def _mass(self, among: Mask | np.bool_) -> Floats:
        chances = np.exp(np.minimum(self.logprob, 1)) * among
        return np.bincount(self.row, chances, self.size).astype(float)

    def _largest(self, among: Mask | slice) -> Floats:
        largest = np.full(self.size, np.nan)
        np.fmax.at(largest, self.row[among], self.logprob[among])
        return largest

    def top(self) -> tuple[pa.Array, Floats]:
        """Find each row's likeliest token, the first of any that tie, and its logprob, or NaN."""
        logprob, place = self._largest(slice(None)), np.full(self.size, -1)
        ties = np.flatnonzero(self.logprob == logprob[self.row])
        rows, firsts = np.unique(self.row[ties], return_index=True)
        place[rows] = ties[firsts]
        # APIs round a sure token's logprob to 0, and still list others.
        others = self._mass(np.arange(len(self.row)) != place[self.row])
        logprob = np.where(logprob >= 0, np.log1p(-np.minimum(others, 0.5)), logprob)
        logprob[self.has_too_much] = np.nan
        return self.token.take(pa.array(place, mask=place < 0)), logprob

    def logprob_of(self, tokens: pa.Array) -> Floats:
        """Find the logprob of a given token in each row, or NaN where it is not listed."""
        return self._largest(as_mask(pc.equal(self.token, tokens.take(self.row))))


class TopLogprobs(Logprob):
    """Listed tokens. The confidence is the top one's own probability, as the rest is unknown."""

    name = role = "top_logprobs"
    settings, answer_name = ("absent",), "top_token"
    demand = "a list of {token, logprob}, or a mapping"

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return list(kinds) == [TOKEN_LISTS]

    @property
    def label_columns(self) -> dict[str, str]:
        return {"data.label": self.data.label, "data.top_logprobs": self.columns[0]}

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        return [pa.array(_Listed(stored[0]).top()[1])]

    def answers(self, stored: list[pa.Array]) -> pa.Array:
        return _Listed(stored[0]).top()[0]

    def read_labels(self, columns: Columns, rows: RowFilter) -> Codes:
        label, name = self.label_columns.values()
        self._filter_labels(columns[label], label, rows)
        listed, labels = self._listed_and_labels(columns)
        token, logprob = listed.top()
        rows.reject(listed.has_too_much, name, _TOO_MUCH, may_drop=False)
        rows.reject(np.isnan(logprob), name, "no token is listed.")
        return as_mask(pc.equal(token, labels)).astype(np.int32)

    def nll_among_others(self, columns: Columns) -> Floats:
        listed, labels = self._listed_and_labels(columns)
        token, logprob = listed.top()
        with np.errstate(divide="ignore"):
            share = listed.logprob_of(labels) - np.log(-np.expm1(logprob))
        return np.where(as_mask(pc.equal(token, labels)), 0, -share)

    def _listed_and_labels(self, columns: Columns) -> tuple[_Listed, pa.Array]:
        """Give the listed tokens and the labels, both spelled as they are compared."""
        listed = _Listed(columns[self.columns[0]])
        listed.token = self._compared(listed.token)
        return listed, self._compared(texts_by_row(columns[self.data.label]))

    def has_unclear_labels(self, source: Source) -> bool:
        return True

    def count_remarks(self, columns: Columns, chosen: Mask) -> dict[str, int]:
        listed, labels = self._listed_and_labels(columns)
        is_unlisted = np.isnan(listed.logprob_of(labels))
        return {"unlisted": int((is_unlisted & chosen).sum()), "all": int(chosen.sum())}

    def remarks(self, counts: Mapping[str, int], wants_nll: bool) -> Iterator[str]:
        if counts["unlisted"] == counts["all"] >= FEWEST_ROWS:
            raise InputError(
                f"{self.source_name}: no label is among its row's tokens. Spell labels as the "
                "tokens are: A and not 0, and only a word's first token."
            )
        if counts["unlisted"] and wants_nll:
            yield (
                f"In {counted(counts['unlisted'], 'row')} the label is not among the listed "
                "tokens, so NLL is null wherever one of them counts. No other metric needs it."
            )

    def explain(self, row: Tensor) -> str:
        return f"no token is listed, or their probabilities sum to over 1. {FIX_OR_DROP}"


class Options(Logits):
    """The listed tokens that spell data.classes, as a vector. The others are masked."""

    name, role = "options", "top_logprobs"
    demand, needs_classes, suspicions = TopLogprobs.demand, True, ()

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        self.classes = len(self.class_names) if self.class_names else self.classes

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return TopLogprobs.takes(kinds)

    @property
    def label_columns(self) -> dict[str, str]:
        return {"data.label": self.data.label, "data.top_logprobs": self.columns[0]}

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        logits = self._logits(stored[0])
        return [pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])]

    def count_remarks(self, columns: Columns, chosen: Mask) -> dict[str, int]:
        chances = np.exp(self._logits(columns[self.columns[0]])[chosen])
        counts = {"little": chances.sum(axis=1) < 0.5, "sole": (chances > 0).sum(axis=1) == 1}
        said = self.read_labels(columns, RowFilter(self._source, range(len(chosen)), drops=True))
        for at, name in enumerate(self.class_names or []):
            counts[f"={name}"] = chances[:, at]
            counts[f"label {name}"] = said[chosen] == at
        return {name: int(np.count_nonzero(rows)) for name, rows in counts.items()}

    def remarks(self, counts: Mapping[str, int], wants_nll: bool) -> Iterator[str]:
        labels = [name for name in self.class_names or [] if counts[f"label {name}"]]
        if never := [name for name in labels if not counts[f"={name}"]]:
            raise InputError(
                f"{self.source_name}: no row lists {listing(never)} among its tokens, so the other "
                "options would take its probability. Spell each class, in data.classes and in the "
                "labels, as its first token. Or leave data.classes out."
            )
        if counts["little"] or counts["sole"]:
            yield (
                f"In {counted(counts['little'], 'row')} the options have under half of the "
                f"probability, and in {counts['sole']:,} only one is listed. Renormalising makes "
                "such rows look sure. Without data.classes, the confidence is the top token's own."
            )

    def _logits(self, lists: pa.Array) -> Floats:
        listed, options = _Listed(lists), pa.array(self.class_names, pa.large_string())
        places = pc.index_in(listed.token, options)
        if len(pc.unique(folded(options))) == len(options):
            places = pc.index_in(folded(listed.token), folded(options))
        is_option = as_mask(places.is_valid())
        logits = np.full((listed.size, len(options)), -np.inf)
        at = listed.row[is_option], places.drop_null().to_numpy()
        np.logaddexp.at(logits, at, listed.logprob[is_option])
        logits[listed.has_too_much] = np.inf
        return logits

    def explain(self, row: Tensor) -> str:
        if row.isposinf().any():
            return _TOO_MUCH
        return (
            "none of data.classes is among its tokens. Without data.classes such a row counts as "
            "wrong. With it, mark the row as true in a column `unanswered`."
        )
