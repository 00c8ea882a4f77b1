"""The fourth stage: from the rows of a sample to the sums that metrics are functions of."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from calsweep.config import schema
from calsweep.grouping import binning
from calsweep.grouping.bootstrap import Bootstrap, Sample
from calsweep.grouping.slices import Slice
from calsweep.score import Calibrator, Rows, Scored
from calsweep.tally.bins import Bins, tally_bins
from calsweep.tally.classes import ClassBins
from calsweep.tally.labels import Frequencies, Labels
from calsweep.tally.levels import Levels
from calsweep.tally.means import Means
from calsweep.tally.ranks import Ranking, Selection, on_one_scale, with_mirrors_tied

__all__ = ["Bins", "ClassBins", "Labels", "Levels", "Means", "Selection", "Tallier", "of_answer"]


class Tallier:
    def __init__(self, rows: Rows, settings: schema.Binning, bootstrap: Bootstrap) -> None:
        self.rows, self._settings, self.bootstrap = rows, settings, bootstrap
        self._widths = {
            is_identity: binning.equal_width(settings, edges)
            for is_identity, edges in ((True, rows.stored_edges), (False, binning.exact_edges))
        }
        self._last: tuple[Slice, Frequencies] | None = None
        self._taken: tuple[Slice, Calibrator, Scored] | None = None

    def under(self, settings: schema.Bootstrap) -> "Tallier":
        ours = self.bootstrap
        return Tallier(self.rows, self._settings, Bootstrap(settings, ours.clustered, ours.device))

    def sample(self, each: Slice) -> Sample:
        return self._frequencies(each).sample

    def new_sample(self, each: Slice) -> Sample:
        """Without putting the last slice's out of mind."""
        return each.sample(self.rows.keys, self.bootstrap)

    def _frequencies(self, each: Slice) -> Frequencies:
        if self._last is None or self._last[0] is not each:
            self._last = each, Frequencies(self.new_sample(each), self.rows.keys, each)
        return self._last[1]

    def tallies(
        self, each: Slice, calibrator: Calibrator, kinds: Collection[type]
    ) -> Iterator[Any]:
        """A slice's tallies. Those that few metrics need do no work until they are asked."""
        rows, means = self.rows, self.means(each, calibrator)
        yield means

        sample = means.sample
        levels = Levels(sample, means.scored.confidence, means.scored.outcome)
        yield from self.bins(levels, calibrator)
        if ClassBins in kinds and not each.is_partial:
            widths = self._widths[calibrator.is_identity]
            yield from (ClassBins(sample, rows.by_class[calibrator], each, one) for one in widths)
        yield levels
        if Ranking in kinds:
            yield Ranking(self.ranked(levels, each, calibrator, of_top_class=False))
        if Selection in kinds:
            levels = (
                self.selection(each, calibrator) if rows.layout.target == "positive" else levels
            )
            yield Selection(self.ranked(levels, each, calibrator, of_top_class=True))
        yield Labels(means, self._frequencies(each))

    def scored(self, each: Slice, calibrator: Calibrator) -> Scored:
        """The last are kept, as the studies ask for them in turn."""
        if self._taken is None or self._taken[0] is not each or self._taken[1] != calibrator:
            self._taken = each, calibrator, Scored(*each.take(self.rows.scored[calibrator]))
        return self._taken[2]

    def means(self, each: Slice, calibrator: Calibrator) -> Means:
        scored = self.scored(each, calibrator)
        return Means(self.sample(each), scored, worst_brier=2 if self.rows.layout.is_vector else 1)

    def selection(self, each: Slice, calibrator: Calibrator) -> Levels:
        """The top class's probability, against being right."""
        confidence, _, correct, *_ = self.scored(each, calibrator)
        return Levels(self.sample(each), of_answer(confidence, self.rows, calibrator), correct)

    def bins(self, levels: Levels, calibrator: Calibrator) -> Iterator[Bins]:
        masses = binning.equal_mass(self._settings, levels.columns[0], levels.sample.weights)
        return tally_bins(levels, self._widths[calibrator.is_identity] + masses)

    def ranked(
        self, levels: Levels, each: Slice, calibrator: Calibrator, of_top_class: bool
    ) -> Levels:
        layout, folds = self.rows.layout, self.rows.keys.fold
        is_mirrored = layout.kind == "binary_probs" and (of_top_class or not layout.positive)
        tidied = with_mirrors_tied if is_mirrored else torch.as_tensor
        confidence, outcome = levels.columns
        if folds is not None and calibrator.is_fitted:
            (scale,) = each.take([self.rows.uncalibrated])
            scale = _of_top_class(scale) if of_top_class and layout.target == "positive" else scale
            weights = levels.sample.host_weights
            confidence = on_one_scale(confidence, tidied(scale), folds[each.members], weights)
        elif not is_mirrored:
            return levels
        return Levels(levels.sample, tidied(confidence), outcome)


def of_answer(confidence: Tensor, rows: Rows, calibrator: Calibrator) -> Tensor:
    """The top class's probability, whatever the target is."""
    if rows.layout.target != "positive":
        return confidence
    is_stored = rows.layout.kind == "binary_probs" and calibrator.is_identity
    return (with_mirrors_tied if is_stored else torch.as_tensor)(_of_top_class(confidence))


def _of_top_class(of_class_one: Tensor) -> Tensor:
    return torch.maximum(of_class_one, 1 - of_class_one)
