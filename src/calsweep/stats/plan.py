"""All that is settled before a prediction is read. Nothing changes it afterwards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Codes
from calsweep.core.lazy import torch
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import Config
from calsweep.data.keys import Keys, Role
from calsweep.data.keys.batch import BatchKeys
from calsweep.data.keys.census import Census
from calsweep.data.keys.misuse import truth_columns
from calsweep.data.keys.reader import KeyReader
from calsweep.data.keys.slices import Slicing
from calsweep.data.keys.splits import Method
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.kind import exact_edges
from calsweep.data.kinds.multilabel import ByClass
from calsweep.data.kinds.reduced import Sketches
from calsweep.io.read.columns import Groups
from calsweep.io.read.source import Source
from calsweep.stats.binning import Binning, equal_width
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Summed

_STEPS = 10_000


class Dataset(NamedTuple):
    """A source whose keys have been checked and counted."""

    reader: KeyReader
    census: Census


class RankSite(NamedTuple):
    """Where a rank runs."""

    host: str
    device: str
    threads: int


class LevelLimits(NamedTuple):
    """The most levels that a slice keeps, for its estimates and for its replicates."""

    fine: int
    coarse: int


@dataclass(frozen=True)
class Keeps:
    """What the job's metrics and studies need of its rows. Its summary holds nothing else."""

    sums: dict[tuple[str, Calibrator | None], Summed] = field(default_factory=dict)
    class_sums: bool = False
    levels: bool = False  # whether each row's is worked out
    merged: LevelLimits | None = None  # if levels are needed, and the rows would not fit
    ranks_by_fold: bool = False
    rows: bool = False
    columns: tuple[str, ...] = ()  # of the source, beside each row
    notes: tuple[Callable[..., dict[str, Any]], ...] = ()  # see Study.annotate
    unlabelled: tuple[Role, ...] = ()  # the rows with no outcome whose predictions count
    fit_rows: bool = False


@dataclass(frozen=True)
class Plan:
    config: Config  # as far as the source allows it
    device: torch.device  # of this rank
    sites: list[RankSite]  # of every rank
    budget_bytes: int  # the least of any rank
    bootstrap: Bootstrap
    method: Method
    evaluated: Dataset
    fitted: Dataset | None  # where the fit rows are, which may be the same
    slicings: list[Slicing]
    fold_names: list[str]  # empty unless cross-fitting
    has_truth: bool  # whether every evaluated row's true class is known
    compares_within: bool  # whether compare.baseline is a model of this source
    keeps: Keeps = field(default_factory=Keeps)

    @property
    def source(self) -> Source:
        return self.evaluated.reader.source

    @property
    def kind(self) -> InputKind:
        return self.evaluated.reader.kind

    @property
    def kinds(self) -> list[InputKind]:
        """Of the evaluated rows and of the fit rows."""
        return [dataset.reader.kind for dataset in (self.evaluated, self.fitted) if dataset]

    @property
    def source_columns(self) -> list[str]:
        """The stored columns of the predictions."""
        return self.source.scores if isinstance(self.source, ByClass) else self.kind.columns

    @property
    def has_sketches(self) -> bool:
        return any(isinstance(kind, Sketches) for kind in self.kinds)

    @property
    def temperatures(self) -> tuple[float, float]:
        """The least and the greatest that a fit may give."""
        return Sketches.temperatures if self.has_sketches else InputKind.temperatures

    @property
    def models(self) -> Groups:
        return self.evaluated.reader.models

    @property
    def has_attempts(self) -> bool:
        """Whether some rows abstained or went unanswered, which accuracy must count."""
        return self.evaluated.census.without_answer > 0

    @functools.cached_property
    def slicings_by_truth(self) -> set[str | None]:
        """In their slices even a calibrated model has a gap."""
        truth = truth_columns(self.kind, self.config)
        return {slicing.by for slicing in self.slicings if truth.intersection(slicing.columns)}

    @property
    def fit_role(self) -> Role:
        return Role.EVALUATED if self.method == "folds" else Role.FIT

    @functools.cached_property
    def calibrators(self) -> list[Calibrator]:
        """Those that figures are given under."""
        named = [Calibrator(name) for name in self.config.calibrators if name != "fixed"]
        return named + [Calibrator("fixed", fixed) for fixed in self.config.temperatures]

    @functools.cached_property
    def scored_calibrators(self) -> list[Calibrator]:
        """Each once, as T = 1 is scored as `none`."""
        return list(dict.fromkeys(calibrator.scored_as for calibrator in self.calibrators))

    @property
    def fold_seed(self) -> int:
        return seed_for(Purpose.FOLDS, self.config.split.seed)

    def with_groups(self, keys: BatchKeys, columns: Mapping[str, pa.Array]) -> BatchKeys:
        """The keys of a batch of the evaluated source, with their folds and slices."""
        (reader, census), fold = self.evaluated, None
        if random := census.random_folds:
            # The fused kernels hash folds themselves, where a hash is all that it takes.
            if not random.is_hash or self.keeps.unlabelled or self.has_sketches:
                fold = random.assign(keys.models, keys.units)
        elif census.fold_values and reader.fold_column:
            fold = census.fold_values.groups.find([columns[reader.fold_column]]).astype(np.int8)
        if fold is not None and census.rows[[Role.UNSCORED, Role.UNLABELLED]].any():
            # No fit has seen these rows, so any will do.
            fold *= keys.has_role(Role.EVALUATED)
        slices = tuple(slicing.find(keys, columns) for slicing in self.slicings[1:])
        return dataclasses.replace(keys, fold=fold, slices=slices)

    def fit_groups(self, keys: Keys) -> Codes:
        """Rows of one model and fold are scored with the same fit."""
        return keys.model if keys.fold is None else keys.model * len(self.fold_names) + keys.fold

    def rounded_edges(self, calibrator: Calibrator) -> Callable[[int], torch.Tensor]:
        return self.kind.rounded_edges if calibrator.is_identity else exact_edges

    @property
    def mass_counts(self) -> list[int]:
        """The numbers of bins of the equal-mass binnings."""
        return self.config.binning.bins if "mass" in self.config.binning.scheme else []

    def widths(self, calibrator: Calibrator) -> list[Binning]:
        """The equal-width binnings. Stored values count as on an edge if they were meant to be."""
        return self._widths[calibrator.is_identity]

    @functools.cached_property
    def _widths(self) -> dict[bool, list[Binning]]:
        edges = {True: self.kind.rounded_edges, False: exact_edges}
        return {stored: equal_width(self.config.binning, edges[stored]) for stored in edges}

    @property
    def class_edge_slack(self) -> float:
        """A binary score's other class has 1 − p, which rounding moves off p's edge."""
        return (
            0 if self.kind.is_vector else 1e-7 if self.config.binning.closed == "right" else -1e-7
        )

    def least_that_meets(self, threshold: float, calibrator: Calibrator) -> float:
        """The least confidence that meets a threshold, allowing for how 0.9, say, was stored."""
        step = round(threshold * _STEPS)
        if not (calibrator.is_identity and step / _STEPS == threshold and 0 < step < _STEPS):
            return threshold
        return min(threshold, float(self._stored_steps[step - 1]))

    @functools.cached_property
    def _stored_steps(self) -> torch.Tensor:
        return self.kind.rounded_edges(_STEPS).min(dim=0).values
