"""The fourth stage: from the rows of a sample to the sums that metrics are functions of."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from calsweep import binning
from calsweep.bootstrap import Bootstrap
from calsweep.config import schema
from calsweep.score import Calibrator, Rows, Scored
from calsweep.slices import Slice
from calsweep.tally.bins import Bins, tally_bins
from calsweep.tally.classes import ClassBins
from calsweep.tally.labels import Frequencies, Labels
from calsweep.tally.levels import Levels, Selection
from calsweep.tally.means import Means

__all__ = ["Bins", "ClassBins", "Labels", "Levels", "Means", "Selection", "Tallier"]


class Tallier:
    def __init__(self, rows: Rows, settings: schema.Binning, bootstrap: Bootstrap) -> None:
        self.rows, self._settings, self._bootstrap = rows, settings, bootstrap
        self._widths = {
            is_identity: binning.equal_width(settings, edges)
            for is_identity, edges in ((True, rows.stored_edges), (False, binning.exact_edges))
        }
        self._last: tuple[Slice, Frequencies] | None = None

    def tallies(
        self, each: Slice, calibrator: Calibrator, kinds: Collection[type]
    ) -> Iterator[Any]:
        """A slice's tallies. Those that few metrics need do no work until they are asked."""
        rows, layout = self.rows, self.rows.layout
        if self._last is None or self._last[0] is not each:
            self._last = each, Frequencies(each.sample(rows.keys, self._bootstrap), rows.keys, each)
        sample = self._last[1].sample
        scored = Scored(*each.take(rows.scored[calibrator]))
        means = Means(sample, scored, worst_brier=2 if layout.is_vector else 1)
        yield means

        widths = self._widths[calibrator.is_identity]
        masses = binning.equal_mass(self._settings, scored.confidence, sample.weights)
        levels = Levels(sample, scored.confidence, scored.outcome)
        yield from tally_bins(levels, widths + masses)
        if ClassBins in kinds and not each.is_partial:
            yield from (ClassBins(sample, rows.by_class[calibrator], each, one) for one in widths)

        yield levels
        if Selection in kinds and layout.target == "positive":
            in_top_class = torch.maximum(scored.confidence, 1 - scored.confidence)
            levels = Levels(sample, in_top_class, scored.correct)
        yield Selection(levels)
        yield Labels(means, self._last[1])
