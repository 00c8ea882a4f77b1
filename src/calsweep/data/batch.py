"""One batch of a pass: its predictions on the job's device, and their keys."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core.arrays import Indices, Mask, send
from calsweep.core.errors import FIX_OR_DROP, InputError
from calsweep.core.lazy import Tensor, cached
from calsweep.data.keys import BatchKeys, Keys, Role
from calsweep.data.kinds.labels import OF_NUMBERS, are_measurements
from calsweep.data.plan import DataPlan, Dataset
from calsweep.io.read.tensors import Block
from calsweep.kernels.rows import Predictions, RowKeys, Scores


class Decoded(NamedTuple):
    block: Block
    keys: BatchKeys
    columns: dict[str, pa.Array]  # that the plan keeps
    decoder: str | None
    information: Tensor | None = None  # of an ensemble


class Batch:
    """Some rows of a decoded block. Whatever takes an array for each row is made on first use."""

    def __init__(
        self,
        plan: DataPlan,
        dataset: Dataset,
        decoded: Decoded,
        chosen: Mask,
        in_place: bool = False,
    ) -> None:
        """Take the `chosen` rows. `in_place` keeps any between them too, for kernels to skip."""
        self._plan, self._dataset, self._decoded = plan, dataset, decoded
        self._selection = chosen, in_place
        self.kind = dataset.reader.kind
        _, values, lengths = decoded.block
        self.size, first = int(np.count_nonzero(chosen)), int(chosen.argmax())
        rows: slice | Indices = slice(first, first + self.size)
        self.chosen: Mask | None = None  # of its own rows, unless they all are
        if not chosen[rows].all():
            rows = slice(first, None) if in_place else np.flatnonzero(chosen)
            self.chosen = chosen[rows] if in_place else None
        if isinstance(rows, slice):
            self._stored = values[rows]
        else:
            self._stored = values.index_select(0, send(rows, values.device))
        self._rows, self.compact = rows, decoded.keys[rows]
        width = self.kind.classes_in(values)
        self.classes = np.array([width], np.int32) if lengths is None else lengths[rows]
        self._is_ragged = lengths is not None

    def send(self, array: Any) -> Any:
        """Move an array to the batch's device. None stays None."""
        return None if array is None else send(array, self._stored.device)

    def within(self, plan: DataPlan) -> Batch:
        """Give the same fit rows, with the folds that another plan gives them."""
        assert plan.fitted
        return Batch(plan, plan.fitted, self._decoded, *self._selection)

    def narrowed(
        self,
        keeps: Callable[[BatchKeys], Mask],
        change: Callable[[BatchKeys], BatchKeys] | None = None,
        in_place: bool = False,
    ) -> Batch | None:
        """Give the rows that `keeps` marks, with their keys changed, or None if there are none."""
        keys = self._decoded.keys
        chosen = self._selection[0] & keeps(keys)
        decoded = self._decoded._replace(keys=change(keys)) if change else self._decoded
        return Batch(self._plan, self._dataset, decoded, chosen, in_place) if chosen.any() else None

    # For kernels.

    @cached
    def predictions(self) -> Predictions:
        return self.kind.predictions(self._stored, self.lengths)

    @cached
    def row_keys(self) -> RowKeys:
        """The keys as kernels take them, but for the slices, which only the last pass needs."""
        keys, labels = self.compact, self.compact.label
        may_differ = self.lengths is not None or self.kind.classes is None
        if may_differ and self._unfit is not None:  # kernels know only the longest row's classes
            labels = np.where(self._unfit, np.int32(-1), labels)
        first, numbers = (keys.rows.start, None) if isinstance(keys.rows, range) else (0, keys.rows)
        return RowKeys(
            labels=self.send(labels),
            first=first,
            numbers=self.send(numbers),
            chosen=self.send(self.chosen),
            weights=self.send(keys.weight),
            units=self.send(keys.unit),
            models=self.send(keys.model),
            folds=self.send(keys.fold),
            fold_count=self._plan.fold_count,
            fold_seed=self._plan.fold_seed,
            observed=self.send(keys.observed),
        )

    @cached
    def sliced_keys(self) -> RowKeys:
        slices = self.compact.slices
        return self.row_keys._replace(slices=self.send(np.stack(slices)) if slices else None)

    def stated_scores(self) -> Scores:
        """Score the rows uncalibrated, at the single β of 1."""
        keys = RowKeys(self.row_keys.labels)
        return self.kind.score(self.predictions, keys, self.send(np.ones((1, 1))))

    # For work on single rows.

    @cached
    def keys(self) -> Keys:
        return dataclasses.replace(self.compact.expanded(), fold=self.folds)

    @cached
    def folds(self) -> npt.NDArray[np.int8] | None:
        keys, random = self.compact, self._dataset.census.random_folds
        return random.assign(keys.models, keys.units) if random and keys.fold is None else keys.fold

    @cached
    def labels(self) -> Tensor:
        """The labels [n] on the device, with 0 for any that is no class."""
        labels = self.row_keys.labels
        return labels if self._unfit is None else labels.masked_fill(self.send(self._unfit), 0)

    @cached
    def lengths(self) -> Tensor | None:
        return send(self.classes, self._stored.device) if self._is_ragged else None

    @cached
    def prepared(self) -> Tensor:
        """The values after `InputKind.prepare`. A row whose label is no class is NaN too."""
        values = self._stored
        if self._unfit is not None:
            by_row = (-1, 1)[: values.ndim]
            values = values.masked_fill(self.send(self._unfit).view(by_row), math.nan)
        return self.kind.prepare(values, self.lengths)

    @cached
    def information(self) -> Tensor:
        """The mutual information [n] of an ensemble's members."""
        every, rows = self.send(self._decoded.information), self._rows
        return every[rows if isinstance(rows, slice) else self.send(rows)]  # type: ignore[no-any-return]

    def columns(self) -> dict[str, pa.Array]:
        rows = self.compact.numbers - self._decoded.block.start
        return {name: column.take(rows) for name, column in self._decoded.columns.items()}

    @cached
    def _unfit(self) -> Mask | None:
        """The rows whose label is no class, or None if there are none."""
        labels = self.compact.label
        if not isinstance(labels, np.ndarray):
            return None
        unfit: Mask = (labels < 0) | (labels >= self.classes)
        if self.kind.positive and self.kind.classes is None:
            unfit |= self.classes != 2
        return unfit if unfit.any() else None

    # Bad rows.

    def valid_rows(self, invalid: Tensor, among: Mask | None = None) -> Mask:
        """Mark the rows that no kernel flagged. Raise for the first other, unless it is dropped."""
        flagged = invalid.cpu().numpy()
        refused = flagged if among is None else flagged & among
        if self.kind.data.invalid != "drop" and refused.any():
            raise self.error_for(self.compact.rows[int(refused.argmax())])
        return ~flagged

    def error_for(self, number: int) -> InputError:
        """Say what is wrong with the invalid row that has this number in the source."""
        row = int(self.compact.numbers.searchsorted(number))
        return self._other_numbering(np.array([row])) or self._describe(row)

    def refuse_other_numberings(self) -> None:
        """Refuse measurements, and labels of 1..K or ±1, even under `drop`, which would hide it."""
        if self._unfit is not None and self._has_measurements():
            raise self._describe(int(self._unfit.argmax()))
        if not self._has_zero.all() and self._unfit is not None:
            rows = np.flatnonzero(self._unfit if self.chosen is None else self._unfit & self.chosen)
            if error := self._other_numbering(rows):
                raise error

    def _has_measurements(self) -> bool:
        assert self._unfit is not None
        chosen = slice(None) if self.chosen is None else self.chosen
        is_outside = self._unfit & (self.classes > 0)
        return self.kind.has_classes and are_measurements(
            self.compact.labels[chosen], is_outside[chosen]
        )

    @property
    def _has_zero(self) -> Mask:
        """For each model, whether any row in this batch's split has the label 0."""
        is_fit = self.compact[:1].has_role(Role.FIT)[0]
        census = self._dataset.census
        return census.zeros[Role.FIT if is_fit else Role.EVALUATED] + census.earlier_zeros > 0

    def _other_numbering(self, rows: Indices) -> InputError | None:
        labels, lacks_zero = self.compact.labels[rows], ~self._has_zero[self.compact.models[rows]]
        classes = np.broadcast_to(self.classes, len(self.compact))[rows]
        minus_ones = rows[(labels == -1) & (classes == 2) & lacks_zero]
        if len(minus_ones):
            return self._bad_label(
                minus_ones[0],
                "the labels have -1 and no 0, but classes are numbered 0..1. If -1 is a class, set "
                "'data.classes=[-1,1]'. Only if it marks rows to skip, set data.ignore_label.",
            )
        past_the_end = rows[(labels == classes) & (classes > 0) & lacks_zero]
        if len(past_the_end):
            last = int(self.compact.labels[past_the_end[0]])
            listed = ",".join(map(str, range(1, last + 1))) if last <= 12 else f"1,2,...,{last}"
            return self._bad_label(
                past_the_end[0],
                f"the labels run 1..{last}, but classes are numbered 0..{last - 1}. Subtract 1 "
                f"from them, or set 'data.classes=[{listed}]'.",
            )
        return None

    def _describe(self, row: int) -> InputError:
        label, kind = int(self.compact.label[row]), self.kind
        classes = int(np.broadcast_to(self.classes, len(self.compact))[row])
        if kind.data.members is True and not kind.is_vector and label > 1:
            return self._bad_label(
                row,
                f"the label is {label}, and under data.members=true a flat list has each member's "
                "binary score. Give each row [members, classes]. Or if each member has a row or a "
                "file of its own, name their column, as in data.members=seed.",
            )
        if classes and not 0 <= label < classes and self._has_measurements():
            fault = f"the label {label} is outside 0..{classes - 1}, as many others are"
            return self._bad_label(
                row,
                f"{fault}. {OF_NUMBERS} For classes that are numbered otherwise, list them in "
                "data.classes.",
            )
        if classes and not 0 <= label < classes:
            return self._bad_label(
                row,
                f"the label {label} is outside 0..{classes - 1}, as the row has {classes} classes. "
                f"If labels are numbered otherwise, list them in data.classes; if {label} marks "
                f"rows to skip, set data.ignore_label={label}; or use data.invalid=drop.",
            )
        values = (self._stored[row, :classes] if kind.is_vector else self._stored[row]).cpu()
        if not classes:
            complaint = f"the prediction is null or empty. {FIX_OR_DROP}"
        elif kind.positive and classes != 2:
            complaint = f"data.target=positive needs 2 classes, not {classes}. Use data.target=top."
        else:
            complaint = kind.explain(values)
        at_fault = (values.isnan() | values.isposinf()).int().argmax() if kind.columns[1:] else 0
        source = self._dataset.reader.source
        return source.bad_row(kind.columns[at_fault], self.compact.rows[row], complaint)

    def _bad_label(self, row: int, complaint: str) -> InputError:
        column = next(iter(self.kind.label_columns.values()))
        return self._dataset.reader.source.bad_row(column, self.compact.rows[row], complaint)
