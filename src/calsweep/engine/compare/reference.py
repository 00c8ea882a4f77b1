"""`compare.reference`: each slice against the one that has the reference value in its place."""

from collections.abc import Iterator

from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.monitor import Monitor
from calsweep.data.keys.slices import Slice, Slicing
from calsweep.engine.compare.baseline import Baseline, Values
from calsweep.io.read.columns import text_of
from calsweep.io.read.spellings import spelling
from calsweep.stats.metrics.estimate import MetricValues
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator


class References:
    """A unit has one bootstrap weight in all slices, so one that is in both stays paired."""

    def __init__(self, summary: SummaryView, values: Values, monitor: Monitor) -> None:
        self._summary, self._kept = summary, Baseline(summary, values)
        self._partners: dict[Slice, list[Slice]] = {}
        for column, wanted in summary.plan.compare.reference.items():
            for slicing in (one for one in summary.plan.slicings if column in one.columns):
                if alone := self._pair(slicing, column, wanted):
                    monitor.warn(
                        f"Slices of {slicing.by} with no rows of {column}={wanted} to be compared "
                        f"with: {listing((where.value for where in alone), 5)}."
                    )

    def _pair(self, slicing: Slicing, column: str, given: object) -> list[Slice]:
        """Pair each slice with its reference. Returns those that have none."""
        place = list(slicing.columns).index(column)
        present = dict.fromkeys(name[place] for name in slicing.names)
        wanted = text_of(given)
        if (value := spelling(wanted, present)) is None:
            raise InputError(
                f"{self._summary.plan.source.name}: compare.reference has {wanted!r}, which is no "
                f"slice of {column!r}.{suggestion(wanted, filter(None, present))} The slices are "
                f"{listing(present)}."
            )
        filled = {
            (where.model, name): where
            for where, name in zip(slicing.slices, slicing.names, strict=True)
            if self._summary.rows_in(where)
        }
        alone = []
        for (model, name), where in filled.items():
            if (partner := filled.get((model, (*name[:place], value, *name[place + 1 :])))) is None:
                alone.append(where)
            elif partner != where:
                self._partners.setdefault(where, []).append(partner)
        return alone

    def of(self, ours: SliceView, calibrator: Calibrator) -> Iterator[tuple[Slice, MetricValues]]:
        for partner in self._partners.get(ours.slice, []):
            yield partner, self._kept.values(self._summary.of(partner), calibrator)
