"""A job's plan: all that is settled before a prediction is read. No later stage sees the config."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from calsweep.core.lazy import torch
from calsweep.core.needs import CONFIDENCE, ORDER, Offer, Traits
from calsweep.core.settings import BinningSettings, Compare, HistogramSettings
from calsweep.data.keys.slices import Slice
from calsweep.data.kinds.kind import exact_edges
from calsweep.data.plan import DataPlan
from calsweep.stats.binning import Binning, equal_width
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.periods import Periods
from calsweep.stats.summary.rows import Calibrator, SumsKey
from calsweep.stats.summary.sums import Cells

if TYPE_CHECKING:  # they are computed under a plan
    from calsweep.gate.rules import Gate
    from calsweep.stats.metrics.estimate import Metric
    from calsweep.stats.statistics.statistic import Statistic

_STEPS = 10_000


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
    """What the job's summary holds of its rows."""

    statistics: tuple[type[Statistic], ...] = ()  # of the metrics and the studies
    of_wholes: tuple[type[Statistic], ...] = ()  # those that no slice needs, but each whole model
    cells: Mapping[SumsKey, Cells] = field(default_factory=dict)  # of the sums that kernels make
    levels: bool = False  # whether each row's is worked out
    merged: LevelLimits | None = None  # if levels are needed, and the rows would not fit
    ranks_by_fold: bool = False
    rows: bool = False
    fit_rows: bool = False
    whole_source: bool = False  # unless so, a loop may summarise its rows part by part

    def statistic(self, name: str) -> type[Statistic]:
        return next(one for one in self.statistics if one.name == name)

    def slicings_of(self, name: str) -> slice:
        """Pick from the job's slicings those that have a statistic's sums."""
        return slice(1 if self.statistic(name) in self.of_wholes else None)


@dataclass(frozen=True)
class Plan(DataPlan):
    """The outcome of matching what a job asks for with what its input offers."""

    sites: list[RankSite]  # of every rank
    bootstrap: Bootstrap
    binning: BinningSettings
    calibrators: list[Calibrator]  # that figures are given under
    histogram: HistogramSettings
    insists_on_fit: bool  # whether temperature scaling is the user's choice, and not the default
    metrics: Mapping[str, Metric[Any]]  # of every slice
    whole_metrics: Mapping[str, Metric[Any]]  # of each model's whole, which may have more
    rank_by: str  # the column that rank metrics take their order from
    confident_errors: int  # that are listed of each model
    traits: Mapping[str, Traits]  # of all that the metrics and the studies give
    studies: Mapping[str, Any]  # the settings of each, by its name
    compare: Compare
    compares_within: bool  # whether compare.baseline is a model of this source
    gate: Gate
    has_truth: bool  # whether every evaluated row's true class is known
    keeps: Keeps = field(default_factory=Keeps)
    periods: Periods | None = None  # under the study monitor

    def metrics_of(self, where: Slice, calibrator: Calibrator) -> Mapping[str, Metric[Any]]:
        metrics = self.whole_metrics if where.is_whole else self.metrics
        lacking = self.lacks(where.model, calibrator)
        return {name: one for name, one in metrics.items() if lacking.isdisjoint(one.needs)}

    def lacks(self, model: int, calibrator: Calibrator) -> set[Offer]:
        """Give what a model's rows lack under a calibrator, of a confidence and an order."""
        if ORDER not in self.kind.offers or self.evaluated.reader.gives_no_confidence[model]:
            return {CONFIDENCE, ORDER}
        return {CONFIDENCE} if self.kind.has_only_order and calibrator.is_identity else set()

    def traits_of(self, metric: str) -> Traits:
        """Look up a figure's traits. One with none, such as a count, is not compared or signed."""
        return self.traits.get(metric) or Traits()

    @property
    def temperatures(self) -> tuple[float, float]:
        """The least and the greatest temperature that a fit may give."""
        lowest, highest = zip(*(kind.temperatures for kind in self.kinds), strict=True)
        return max(lowest), min(highest)

    @functools.cached_property
    def calibrator_names(self) -> list[str]:
        return list(dict.fromkeys(calibrator.name for calibrator in self.calibrators))

    @functools.cached_property
    def scored_calibrators(self) -> list[Calibrator]:
        """The calibrators that rows are scored under: each once, as T = 1 is `none`."""
        return list(dict.fromkeys(calibrator.scored_as for calibrator in self.calibrators))

    def rounded_edges(self, calibrator: Calibrator) -> Callable[[int], torch.Tensor]:
        return self.kind.rounded_edges if calibrator.is_identity else exact_edges

    @property
    def mass_counts(self) -> list[int]:
        """The numbers of bins of the equal-mass binnings."""
        return self.binning.bins if "mass" in self.binning.scheme else []

    def widths(self, calibrator: Calibrator) -> list[Binning]:
        """Return the binnings with fixed edges. Stored values are on an edge if meant to be."""
        return self._widths[calibrator.is_identity]

    @functools.cached_property
    def _widths(self) -> dict[bool, list[Binning]]:
        edges = {True: self.kind.rounded_edges, False: exact_edges}
        return {stored: equal_width(self.binning, edges[stored]) for stored in edges}

    @property
    def class_edge_slack(self) -> float:
        """How far to move cuts for a binary score's 1 − p, which rounding moves off p's edge."""
        return 0 if self.kind.is_vector else 1e-7 if self.binning.closed == "right" else -1e-7

    def least_that_meets(self, threshold: float, calibrator: Calibrator) -> float:
        """Find the least confidence that meets a threshold, given how 0.9, say, was stored."""
        step = round(threshold * _STEPS)
        if not (calibrator.is_identity and step / _STEPS == threshold and 0 < step < _STEPS):
            return threshold
        return min(threshold, float(self._stored_steps[step - 1]))

    @functools.cached_property
    def _stored_steps(self) -> torch.Tensor:
        return self.kind.rounded_edges(_STEPS).min(dim=0).values
