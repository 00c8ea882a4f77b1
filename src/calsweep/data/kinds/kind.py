"""The base class of input kinds: how rows are checked, labelled, scored and made logits."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep import kernels
from calsweep.core import limits, needs
from calsweep.core.arrays import Codes, Floats, Mask
from calsweep.core.errors import FIX_OR_DROP, InputError, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import Offer
from calsweep.core.settings import Data
from calsweep.data.kinds import class_columns, labels
from calsweep.data.kinds.labels import Columns, RowFilter
from calsweep.data.kinds.misread import FEWEST_ROWS, Misreading, Suspicion
from calsweep.io.read import types
from calsweep.io.read.columns import equals, missing, nulls, spelled, text_of
from calsweep.io.read.source import Source
from calsweep.kernels.interface import log_expit
from calsweep.kernels.rows import Derivatives, Predictions, RowKeys, Scores, working_dtype

VECTOR = "a number or a flat list of numbers"


class InputKind(ABC):
    """One way in which predictions are stored. Later stages use these members, and never ask
    which kind they have."""

    name: ClassVar[str]  # as the table `jobs` has it
    role: ClassVar[str | None]  # the key under `data` that names its columns
    settings: ClassVar[tuple[str, ...]] = ("classes", "target")  # optional data.* keys it takes
    demand: ClassVar[str] = "a number"  # what each row must hold, for error messages
    needs_classes: ClassVar[bool] = False  # whether it is taken only with data.classes
    is_vector: ClassVar[bool] = False
    has_classes: ClassVar[bool] = True  # a probability for every class, and the true one
    has_confidence: ClassVar[bool] = True
    has_only_order: ClassVar[bool] = False  # whether it has a score that is no probability instead
    has_outcome: ClassVar[bool] = True
    # Whether `prepare` gives logits, which keep precision near 1 and may mask a class.
    stores_logits: ClassVar[bool] = False
    # Whether p and 1 − p are the same confidence, but for rounding.
    ties_complements: ClassVar[bool] = False
    # The range of temperatures that it can be scored at.
    temperatures: ClassVar = limits.LOWEST_TEMPERATURE, limits.HIGHEST_TEMPERATURE
    beyond_temperatures: ClassVar[str | None] = None  # why that is narrower than the limits
    hashes_folds: ClassVar[bool] = True  # whether its scoring can find a row's fold by itself
    versions: ClassVar[Mapping[str, str]] = {}  # of its format, for the table `jobs`
    answer_name: ClassVar[str | None] = None  # of the column that `answers` gives
    # If the keys are read from its columns too, to find the unanswered rows: what makes one so.
    when_unanswered: ClassVar[str | None] = None
    levels: tuple[float, ...] = ()  # of the quantiles at which a forecast is judged
    suspicions: tuple[Suspicion, ...] = ()  # other kinds that its rows may really be

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        self._source, self.source_name, self.data = source, source.name, data
        self.class_names = class_columns.class_names(columns) if columns else None
        listed = [text_of(label) for label in data.classes or []]
        if listed and len(columns) > 1:
            columns = class_columns.in_the_order_of(listed, columns, source.name)
        elif len(listed) == 2 and columns and class_columns.is_named_after(columns[0], listed[0]):
            listed = listed if self.is_vector or not self.has_classes else listed[::-1]
        self.columns, self.class_names = columns, listed or self.class_names
        is_list = self.is_vector and len(columns) == 1
        # None where rows may differ in length.
        self.classes = types.width(source.type_of(columns[0])) if is_list else max(2, len(columns))
        # Whether c is P(class 1), and not the top class's probability.
        self.positive = data.target == "positive" or (data.target == "auto" and not self.is_vector)
        self._by_name, self._mostly_words = bool(listed), False

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        """Whether prediction columns of these types belong to this kind."""
        if cls.is_vector and len(kinds) == 1:
            return types.is_vector(kinds[0]) and types.is_number(kinds[0].value_type)
        filled = [kind for kind in kinds if kind != pa.null()] or kinds  # a class may be all absent
        return cls.is_vector == (len(kinds) > 1) and all(map(types.is_number, filled))

    @property
    def offers(self) -> set[Offer]:
        """What its rows hold for metrics, calibrators and studies."""
        holds = {
            needs.OUTCOME: self.has_outcome,
            needs.CONFIDENCE: self.has_confidence,
            needs.ORDER: self.has_confidence or self.has_only_order,
            needs.EVERY_CLASS: self.has_classes,
            needs.STORED_PREDICTIONS: True,
            needs.MEMBERS: bool(self.data.members),
            needs.TRUE_CLASS: True,  # unless the census finds rows without one
            needs.WHOLE_OUTCOMES: not self.data.fractional,
            needs.ONE_LABEL: not self.data.multilabel,
        }
        return {offer for offer in holds if holds[offer]}

    @property
    def can_be_calibrated(self) -> bool:
        return not self.offers.isdisjoint((needs.ORDER, needs.SIGMA))

    def why_not(self, offer: Offer) -> str:
        """Say why it lacks an offer, as the end of the sentence "x needs <offer>, and ..."."""
        if not self.columns:
            return "there is none. Name the column with data.confidence, data.probs or data.logits."
        if offer == needs.MEMBERS:
            return "data.members is not set."
        if offer == needs.WHOLE_OUTCOMES:
            return "data.fractional is set."
        if offer == needs.EVERY_CLASS and self.has_confidence:
            return f"column {self.columns[0]!r} is only a confidence."
        return f"column {self.columns[0]!r} is read as {self.name.replace('_', ' ')}."

    def require(self, setting: str, offers: Sequence[Offer]) -> None:
        """Refuse a setting by which rows are ranked, unless they have what that needs."""
        for offer in offers:
            if offer not in self.offers:
                raise InputError(
                    f"{self.source_name}: {setting} needs {offer}, and {self.why_not(offer)}"
                )
        if needs.MEMBERS in offers and self._source.members == 1:
            raise InputError(
                f"{self.source_name}: {setting} needs two members or more, and has one."
            )

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return self._source.dtype_of(self.columns) if self.columns else torch.float64

    @property
    def target(self) -> str:
        return "positive" if self.positive and self.has_classes else "top"

    @property
    def worst_brier(self) -> int:
        """The largest Brier score: 2 summed over classes, and 1 for a binary score."""
        return 2 if self.is_vector else 1

    def check_classes(self, classes: int) -> None:
        """Check the number of classes, which for a plain list is known only once it is read."""
        where = f"{self.source_name}, column {self.columns[0]!r}"
        way_out = "Give each row's confidence instead."
        limits.enforce(classes, limits.CLASSES, f"{where}: classes", way_out)
        if classes < 2:
            raise InputError(f"{where}: rows need two classes or more, or one binary score.")
        if self.positive and classes != 2:
            fault = f"data.target=positive needs 2 classes, not {classes:,}"
            raise InputError(f"{where}: {fault}. Use data.target=top.")
        listed = self.data.classes
        if listed and len(listed) != classes:
            fault = f"there are {classes:,} classes, but data.classes lists {len(listed):,}"
            raise InputError(f"{where}: {fault}. List one label a class, in order.")

    # Labels.

    @property
    def label_columns(self) -> dict[str, str]:
        """The columns that the labels come from, by the settings that name them."""
        return {"data.label": self.data.label}

    @property
    def truth_column(self) -> str | None:
        """The column of the labels or outcomes."""
        return next(iter(self.label_columns.values()), None)

    @property
    def truth_columns(self) -> set[str]:
        """The columns by which rows can be picked so that even a calibrated model has a gap."""
        return {self.truth_column or "", self.data.label} if needs.ORDER in self.offers else set()

    @property
    def answer_columns(self) -> list[str]:
        """The columns that an abstention may leave blank."""
        return list(self.label_columns.values())

    def lacks_confidence(self, columns: Columns) -> Mask:
        """Mark the rows [n] whose own column, read among the keys, gives no confidence."""
        return missing(columns[self.columns[0]])

    def has_unclear_labels(self, source: Source) -> bool:
        """Whether `settle_labels` must see the labels before any is read."""
        if not self.has_classes or self._by_name:
            return False
        return bool(self.class_names) or not types.is_numeric(source.type_of(self.data.label))

    def settle_labels(self, values: pa.Array, counts: npt.NDArray[np.int64]) -> None:
        """Decide from the distinct labels and their counts whether they are names or numbers."""
        counts = counts * ~(nulls(values) | self.is_ignored(values))
        if len(self.columns) > 1:
            present = values.filter(counts > 0)
            where = f"{self.source_name}, column {self.data.label!r}"
            words = [] if types.is_numeric(values.type) else spelled(present).to_pylist()
            self.class_names = class_columns.names_among(words, self.columns) or self.class_names
            if self.class_names:
                self._by_name = labels.are_named(present, self.class_names, where)
            self._refuse_an_arbitrary_order()
        if not types.is_numeric(values.type):
            is_word = np.isnan(labels.as_numbers(values, not self.is_vector, one_hot=True))
            self._mostly_words = 2 * counts[is_word].sum() > counts.sum()

    def _refuse_an_arbitrary_order(self) -> None:
        """Refuse labels that index an object's fields, unless those are in their natural order."""
        named, names = getattr(self.data, str(self.role), None), self.class_names or []
        is_of_fields = isinstance(named, list) and len(named) == 1 and "." in named[0].lstrip(".")
        if is_of_fields and not self._by_name and names != sorted(names):
            raise InputError(
                f"{self.source_name}: the labels are numbers, and nothing says which of "
                f"{listing(self.columns, 5)} is class 0. List the fields in the labels' order, as "
                f"in 'data.{self.role}=[{','.join(sorted(self.columns)[:12])}]'."
            )

    def are_class_numbers(self, bounds: pa.Array) -> bool:
        """Whether labels from the first of these values to the second all count as they stand."""
        if not (pa.types.is_integer(bounds.type) or bounds.type == pa.bool_()) or self._by_name:
            return False
        least, greatest = bounds.to_pylist()
        ignored = self.data.ignore_label
        is_beyond = ignored is None or (type(ignored) is int and not least <= ignored <= greatest)
        return is_beyond and 0 <= least <= greatest < (self.classes or limits.CLASSES)

    def read_labels(self, columns: Columns, rows: RowFilter) -> Codes:
        """Read the labels [n]. Whether each is below the number of classes is checked later."""
        name = self.data.label
        self._filter_labels(columns[name], name, rows)
        if self._by_name:
            return labels.by_name(columns[name], name, rows, self.class_names or [])
        return labels.by_number(columns[name], name, rows, not self.is_vector, self._mostly_words)

    def read_outcomes(self, columns: Columns, rows: RowFilter) -> tuple[Codes, Floats | None]:
        """Read each row's class, and its outcome as a number where a class does not say all."""
        if not self.data.fractional:
            return self.read_labels(columns, rows), None
        name = next(iter(self.label_columns.values()))
        self._filter_labels(columns[name], name, rows)
        shares = labels.read_shares(columns[name], name, rows)
        return (shares > 0.5).astype(np.int32), shares

    def _filter_labels(self, column: pa.Array, name: str, rows: RowFilter) -> None:
        if column.null_count:
            may_be_outside = not self.data.ood and "ood" in rows.source.names
            hint = " If column 'ood' marks rows that need none, set data.ood=ood."
            rows.reject(nulls(column), name, f"the label is null.{hint if may_be_outside else ''}")
        rows.ignore(self.is_ignored(column))

    def is_ignored(self, column: pa.Array) -> Mask:
        is_a_class = text_of(self.data.ignore_label) in (self.class_names or [])
        return equals(column, None if is_a_class else self.data.ignore_label)

    def nll_among_others(self, columns: Columns) -> Floats | None:
        """Give each row's full NLL minus the binary NLL of its confidence, or NaN if unknown."""
        return None

    def count_remarks(self, columns: Columns, chosen: Mask) -> dict[str, int]:
        """Count what `remarks` needs in the chosen rows. The counts of batches are summed."""
        return {}

    def remarks(self, counts: Mapping[str, int], wants_nll: bool) -> Iterator[str]:
        yield from ()

    # Predictions.

    def as_numbers(self, stored: list[pa.Array]) -> list[pa.Array]:
        """Convert the stored prediction columns to what `to_blocks` takes."""
        return stored

    @property
    def even_odds(self) -> float:
        """A confidence of a half, as `as_numbers` would give it."""
        return sum(self.data.scale or (0, 1)) / 2

    def answers(self, stored: list[pa.Array]) -> pa.Array | None:
        """Give each row's answer, if the stored predictions hold it beside the numbers."""
        return None

    def misreading(self, rows: Tensor) -> Misreading | None:
        """Say what some stored rows of one model look like, if that is another kind."""
        values = rows.double().numpy()
        values = values[np.isfinite(values.reshape(len(values), -1)).any(axis=1)]
        if len(values) < FEWEST_ROWS:
            return None
        return next(filter(None, (suspicion(values) for suspicion in self.suspicions)), None)

    def classes_in(self, values: Tensor) -> int:
        return values.shape[1] if values.ndim == 2 else 2

    @abstractmethod
    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Convert values to what the other methods take, with NaN in any row out of range."""

    @abstractmethod
    def logits(self, prepared: Tensor) -> Tensor:
        """Give the logits [n, K] that a calibrator takes."""

    @abstractmethod
    def probabilities(self, prepared: Tensor) -> Tensor:
        """Give every class's uncalibrated probability [n, K]."""

    def top_class(self, prepared: Tensor) -> Tensor:
        """Give each row's likeliest class [n], the first of equals, or −1 if there is none."""
        if prepared.ndim == 1:
            return (prepared > 0.5).long().masked_fill_(prepared.isnan(), -1)
        largest, top = prepared.max(1)
        return top.masked_fill_(~largest.isfinite(), -1)

    def stated_confidence(self, prepared: Tensor) -> Tensor | None:
        """Give the uncalibrated confidence [n] in float64, if it is stored as such."""
        return None

    @abstractmethod
    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        """Convert stored values to what `score` and `differentiate` take."""

    @property
    def is_fused(self) -> bool:
        """Whether `score` and `differentiate` are the kernels', which can then sum rows too."""
        return True

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        """Score each row at the betas [groups, M] of its group. The first is 1: uncalibrated."""
        return kernels.for_device(betas.device).score(predictions, keys, betas)

    def differentiate(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
        return kernels.for_device(betas.device).differentiate(predictions, keys, betas)

    def row_columns(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor
    ) -> dict[str, Tensor]:
        """Give any further columns [n] that it offers, at one calibrator's betas [groups]."""
        return {}

    def score_logits(self, logits: Tensor, keys: RowKeys, betas: Tensor) -> Scores:
        """Score what `logits` or `join` gives, at any betas."""
        scores = kernels.for_device(betas.device).score(self._as_logits(logits), keys, betas)
        return scores if self.is_vector else scores._replace(brier=scores.brier / 2)

    def _as_logits(self, logits: Tensor) -> Predictions:
        return Predictions(logits, positive=self.positive, has_classes=self.has_classes)

    def _with_scaled(self, stated: Scores, logits: Tensor, keys: RowKeys, betas: Tensor) -> Scores:
        """Follow the uncalibrated scores with those of other logits at the later betas."""
        scaled = self.score_logits(logits, keys, betas[:, 1:])
        confidence = torch.cat([stated.confidence, scaled.confidence])
        nll = torch.cat([stated.nll, scaled.nll])
        brier = torch.cat([stated.brier, scaled.brier])
        return stated._replace(confidence=confidence, nll=nll, brier=brier)

    def scaled_logits(self, prepared: Tensor, betas: Tensor) -> Tensor:
        """Multiply the logits [n, K] by each row's β [n]."""
        logits = self.logits(prepared)
        dtype = working_dtype(logits.dtype)
        return logits.to(dtype) * betas[:, None].to(dtype)

    def log_odds(self, prepared: Tensor, betas: Tensor, which: int) -> Tensor:
        """Give the top class's log-odds [n] at betas[:, which]. Column 0 means uncalibrated."""
        return top_log_odds(self.scaled_logits(prepared, betas[:, which]) if which else prepared)

    def split(self, prepared: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Split for a curve: the target class [n, 1], its log-odds, and the rest's log-softmax."""
        logits = self.logits(prepared)
        logits = logits.to(working_dtype(logits.dtype))
        top = prepared.argmax(1) if prepared.ndim == 2 else (prepared > 0.5).long()
        chosen = (torch.ones_like(top) if self.positive else top)[:, None]
        others = logits.scatter(1, chosen, -math.inf)
        total = others.logsumexp(1, keepdim=True)
        log_odds = (logits.gather(1, chosen).double() - total)[:, 0]

        # If the target has probability 1, the other classes get equal shares.
        places = torch.arange(logits.shape[1], device=logits.device)
        classes = torch.full_like(total, len(places)) if lengths is None else lengths[:, None]
        even = -(classes - 1).clamp(min=1).to(total.dtype).log()
        others = torch.where(total.isneginf(), even, others - total)
        if lengths is not None:
            others = others.masked_fill(places >= classes, -math.inf)
        return chosen, log_odds, others

    def join(self, chosen: Tensor, log_odds: Tensor, others: Tensor) -> Tensor:
        """Undo `split`, into logits [n, K]."""
        for_it, against = (log_expit(side * log_odds[:, None]).to(others.dtype) for side in (1, -1))
        return (others + against).scatter_(1, chosen, for_it)

    def rounded_edges(self, bins: int) -> Tensor:
        """Round the bin edges k/bins to the input's precision: [ways of rounding, bins − 1]."""
        return exact_edges(bins)

    def explain(self, row: Tensor) -> str:
        """Say what is wrong with an invalid row, and how to fix it."""
        if row.isnan().all():
            return f"the prediction holds NaN or null. {FIX_OR_DROP}"
        if row.isnan().any() and self.data.absent != "mask":
            return (
                "the prediction holds NaN or null. If that stands for a class that was not listed, "
                "set data.absent=mask, as such rows are often the surest. If it is a fault, fix "
                "the row or set data.invalid=drop."
            )
        if row.isposinf().any():
            return f"the prediction holds +inf. {FIX_OR_DROP}"
        return self._complaint(row.double()[~row.isnan()])

    @abstractmethod
    def _complaint(self, row: Tensor) -> str: ...

    @property
    def _least_log(self) -> float:
        return math.log(self.data.clip) if self.data.clip else -math.inf


def top_log_odds(logits: Tensor) -> Tensor:
    """Give the top class's log-odds [n], which keep precision where its probability rounds to 1."""
    logits = logits.double()
    largest, top = logits.max(1)
    return largest - logits.scatter(1, top[:, None], -math.inf).logsumexp(1)


def exact_edges(bins: int) -> Tensor:
    return torch.arange(1, bins, dtype=torch.float64)[None] / bins
