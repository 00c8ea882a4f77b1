"""Where a job's figures go: into the tables, and to the checks that the gate will judge."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import Better, Traits
from calsweep.data.keys.slices import Slice
from calsweep.engine.compare.pairs import Lacking
from calsweep.gate.check import pull_of, pulled, worst_difference
from calsweep.gate.checks import Checks
from calsweep.gate.rules import Ruling
from calsweep.io.results.tables import JobTables
from calsweep.stats.binning import Binning
from calsweep.stats.figures import Figures, OwnRows, key_columns
from calsweep.stats.metrics.cautions import Cautions
from calsweep.stats.metrics.estimate import Estimate, MetricValue, MetricValues
from calsweep.stats.metrics.within_bins import DIAGRAM
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import Calibrator
from calsweep.studies.study import Measured


class Measurements:
    """What has been measured so far. Threads may add to it."""

    def __init__(self, plan: Plan, checks: Checks) -> None:
        self.plan, self.checks, self.cautions = plan, checks, Cautions(plan)
        self.tables = JobTables(dict(zip(plan.by, plan.models.values, strict=True)))
        for agents in plan.panels.values():
            self.tables.add_model(agents[0], without=plan.needs.agents)

    def add(self, result: Measured) -> None:
        if isinstance(result, Ruling):
            self.checks.outright.append(result)
        elif isinstance(result, OwnRows):
            self.tables.own(result.table).add(**result.columns)
        else:
            self._add_metrics(result)
            self.checks.add(result)

    def _add_metrics(self, figures: Figures) -> None:
        columns = key_columns(figures.where, figures.calibrator, figures.place)
        for key, value in figures.values.items():
            rows = value.rows
            if rows is None:
                rows = figures.sample.rows if figures.sample else 0
            estimate = value.estimate(self.plan.bootstrap.level)
            self.tables.metrics.add(**columns, **key._asdict(), n=rows, **estimate._asdict())

    def add_bins(
        self,
        where: Slice | Sequence[Slice],
        calibrator: Calibrator,
        place: int,
        binning: Binning,
        figures: Floats,
    ) -> None:
        """Add one binning's rows of the table `bins`, from their `DIAGRAM`."""
        scheme, count, edges, _ = binning
        columns = key_columns(where, calibrator, place)
        self.tables.bins.add(
            **{name: v[:, None] if isinstance(v, np.ndarray) else v for name, v in columns.items()},
            scheme=scheme,
            bins=count,
            bin=np.arange(count),
            low=edges[:-1],
            high=edges[1:],
            **dict(zip(DIAGRAM, figures, strict=True)),
        )

    def add_differences(
        self,
        ours: Figures,
        theirs: MetricValues,
        compared: str,
        baseline: str | None,
        lacking: Callable[[str], Lacking] | None = None,
    ) -> None:
        """Add our values minus theirs to the table `comparisons`. `lacking` takes a metric."""
        assert ours.sample
        columns = key_columns(ours.where, ours.calibrator, ours.place)
        for key, value in ours.values.items():
            traits = self.plan.traits_of(key.metric)
            if not (traits.is_compared and key in theirs):
                continue
            difference = value.paired_with(theirs[key], traits)._replace(rows=value.rows)
            judged = estimate = difference.estimate(self.plan.bootstrap.level)
            has_verdict = traits.better in ("lower", "higher")
            if lacking and has_verdict:
                shares = lacking(key.metric)
                judged = _at_worst(traits, difference, estimate, shares, ours.sample.rows)
            self.tables.comparisons.add(
                **columns,
                **key._asdict(),
                **estimate._asdict(),
                compared=compared,
                baseline=baseline,
                n=ours.sample.rows if value.rows is None else value.rows,
                verdict=_verdict(judged, traits.better) if has_verdict else None,
            )


def _at_worst(
    traits: Traits, difference: MetricValue, estimate: Estimate, lacking: Lacking, rows: int
) -> Estimate:
    """Widen a difference's interval, so that neither side looks better for the rows it lacks."""
    down, up = lacking if traits.better == "higher" else lacking[::-1]
    worst = worst_difference(traits, difference)
    low = pulled(estimate.ci_low, pull_of(down, difference, rows), -worst)
    high = pulled(estimate.ci_high, pull_of(up, difference, rows), worst)
    return estimate._replace(ci_low=low, ci_high=high)


def _verdict(difference: Estimate, better: Better) -> Any:
    is_above, is_below = difference.ci_low > 0, difference.ci_high < 0
    gain, loss = (is_above, is_below) if better == "higher" else (is_below, is_above)
    words = np.array(["inconclusive", "better", "worse", None], object)
    return words[1 * gain + 2 * loss + 3 * np.isnan(difference.ci_low)]
