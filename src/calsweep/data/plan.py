"""The part of a job's plan that says how its rows are read and grouped."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Codes
from calsweep.core.lazy import cpu, torch
from calsweep.core.needs import Needs
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import Split
from calsweep.data.keys import BatchKeys, Keys, Role
from calsweep.data.keys.census import Census
from calsweep.data.keys.reader import KeyReader
from calsweep.data.keys.slices import Slicing
from calsweep.data.keys.splits import Method
from calsweep.data.kinds import InputKind
from calsweep.io.read.chunks import SEQUENCE
from calsweep.io.read.columns import Groups
from calsweep.io.read.source import Source


class Dataset(NamedTuple):
    """A source whose keys have been checked and counted."""

    reader: KeyReader
    census: Census


@dataclass(frozen=True)
class DataPlan:
    evaluated: Dataset
    fitted: Dataset | None  # where the fit rows are, which may be the same
    slicings: list[Slicing]
    split: Split
    fold_names: list[str]  # empty unless cross-fitting
    needs: Needs  # of all the job's studies
    columns: Mapping[str, list[str]]  # that the studies use, by their keys under `data`
    trusts_role: bool  # whether the user has said how the predictions are read
    device: torch.device  # of this rank
    memory_gb: Any  # a number, or "auto"
    budget_bytes: int  # the least of any rank

    @property
    def source(self) -> Source:
        return self.evaluated.reader.source

    @property
    def kind(self) -> InputKind:
        return self.evaluated.reader.kind

    @property
    def kinds(self) -> list[InputKind]:
        """The kinds of the evaluated rows and of the fit rows."""
        return [dataset.reader.kind for dataset in (self.evaluated, self.fitted) if dataset]

    @property
    def method(self) -> Method:
        return self.evaluated.reader.sides.method

    @property
    def models(self) -> Groups:
        return self.evaluated.reader.models

    @property
    def by(self) -> list[str]:
        """The columns that tell models apart."""
        return self.kind.data.by

    @property
    def ids(self) -> list[str]:
        """The columns that name units, if any do."""
        return self.kind.data.id or []

    @property
    def units_span_parts(self) -> bool:
        """Whether other parts of the job's rows may have more rows of these units."""
        are_sequences = SEQUENCE in self.ids and SEQUENCE in self.source.generated
        return self.source.is_part and bool(self.ids) and not are_sequences

    @property
    def is_weighted(self) -> bool:
        return self.evaluated.reader.is_weighted

    @property
    def has_judge(self) -> bool:
        """Whether the rows that are `EVALUATED` are only those of a judge's with a true label."""
        return self.needs.judged

    @property
    def is_fractional(self) -> bool:
        return self.kind.data.fractional

    @property
    def drops_invalid(self) -> bool:
        return self.kind.data.invalid == "drop"

    @property
    def owes_all(self) -> bool:
        """Whether each model is due the rows that the others have."""
        return self.kind.data.due == "all"

    @property
    def has_attempts(self) -> bool:
        """Whether some rows abstained or went unanswered, which accuracy must count."""
        return self.evaluated.census.without_answer > 0

    @property
    def credits_handoffs(self) -> bool:
        return bool(self.needs.credits_handoffs)

    @property
    def unlabelled_roles(self) -> list[Role]:
        """The roles of the rows with no outcome whose predictions count."""
        if self.needs.unlabelled_elsewhere:
            return [Role.UNSCORED, Role.UNLABELLED]
        return [Role.UNSCORED] if self.needs.unlabelled else []

    def column(self, key: str) -> str | None:
        """The column that data.<key> names for a study, or None if the source has none."""
        return next(iter(self.columns.get(key, ())), None)

    @functools.cached_property
    def kept_columns(self) -> list[str]:
        """The columns of the source that are kept beside each row."""
        return list(dict.fromkeys(name for key in self.needs.reads for name in self.columns[key]))

    @functools.cached_property
    def slicings_by_truth(self) -> set[str | None]:
        """The slicings in whose slices even a calibrated model has a gap."""
        truth = self.kind.truth_columns | {self.evaluated.reader.judge}
        return {slicing.by for slicing in self.slicings if truth.intersection(slicing.columns)}

    @functools.cached_property
    def panels(self) -> dict[int, list[int]]:
        """The agents of each panel, by the panel's number. Those follow the models' numbers."""
        if not self.needs.agents:
            return {}
        columns = zip(self.by, self.models.values, strict=True)
        others = [values for name, values in columns if name != self.needs.agents]
        codes = Groups(others).codes if others else np.zeros(self.models.size)
        members = (np.flatnonzero(codes == code).tolist() for code in np.unique(codes))
        return dict(enumerate(members, self.models.size))

    @property
    def fit_role(self) -> Role:
        return Role.EVALUATED if self.method == "folds" else Role.FIT

    @property
    def fold_count(self) -> int:
        return max(1, len(self.fold_names))  # without cross-fitting, all rows are one fold

    @property
    def fold_seed(self) -> int:
        return seed_for(Purpose.FOLDS, self.split.seed)

    def with_groups(self, keys: BatchKeys, columns: Mapping[str, pa.Array]) -> BatchKeys:
        """Add the folds and slices to the keys of a batch of the evaluated source."""
        reader, census = self.evaluated
        fold = None
        if random := census.random_folds:
            # The fused kernels hash folds themselves, where a hash is all that it takes.
            are_hashed = random.is_hash and all(kind.hashes_folds for kind in self.kinds)
            if not are_hashed or (self.needs.unlabelled and not self.has_judge):
                fold = random.assign(keys.models, keys.units)
        elif census.fold_values and reader.fold_column:
            fold = census.fold_values.groups.find([columns[reader.fold_column]]).astype(np.int8)
        has_unscored = census.rows[[Role.UNSCORED, Role.UNLABELLED, Role.SHOWN]].any()
        if fold is not None and has_unscored and not self.has_judge:
            # No fit has seen these rows, so any will do. A judge's must be scored as the others.
            fold *= keys.has_role(Role.EVALUATED)
        if fold is not None and census.rows[Role.OUTSIDE]:  # to be scored as the others are
            dealt = cpu.hash_into(keys.units, self.fold_seed, self.fold_count).astype(np.int8)
            fold = np.where(keys.has_role(Role.OUTSIDE), dealt, fold)
        slices = tuple(slicing.find(keys, columns) for slicing in self.slicings[1:])
        return dataclasses.replace(keys, fold=fold, slices=slices)

    def fit_groups(self, keys: Keys) -> Codes:
        """Number the rows by their model and fold, which are scored with the same fit."""
        return keys.model if keys.fold is None else keys.model * len(self.fold_names) + keys.fold
