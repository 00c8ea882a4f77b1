"""Each row's chance of having been verified, by which the verified ones stand for all."""

import math

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.settings import BinningSettings
from calsweep.data.keys import Role
from calsweep.stats.binning import equal_width
from calsweep.stats.summary.rows import NONE
from calsweep.studies.study import Study


class Propensities:
    """Weights of rows with a valid prediction, verified or not. Abstentions need no verifying."""

    def __init__(self, study: Study) -> None:
        every, plan = study.summary.all_rows, study.plan
        self.is_chosen = every.is_valid & every.keys.has_role(Role.EVALUATED, Role.UNSCORED)
        self.rows = rows = every.renumbered(self.is_chosen)
        count = plan.needs.propensity_bins
        settings = BinningSettings([count], ["width"], plan.binning.closed)
        (self.binning,) = equal_width(settings, study.kind.rounded_edges)
        self.bins = self.binning.cuts.searchsorted(rows.scores[NONE].confidence)
        self._shape, answered = (study.plan.models.size, count), rows.keys.answered
        self._cells = rows.keys.model * count + self.bins
        is_checked = answered & rows.is_scored
        totals = self.by_cell(rows.weights * answered).ravel()[self._cells]
        checked = self.by_cell(rows.weights * is_checked).ravel()[self._cells]
        given = self._given(study)
        chance = checked / np.where(totals > 0, totals, 1) if given is None else given
        self.is_unseen = answered & ((checked == 0) | (chance == 0))
        # What each verified row stands for.
        self.weights: Floats = rows.weights / np.where(is_checked, chance, 1)

    def by_cell(self, weights: Floats) -> Floats:
        """Sum the rows' weights into [models, bins]."""
        sums = np.bincount(self._cells, weights, math.prod(self._shape))
        return sums.reshape(self._shape).astype(float)

    def _given(self, study: Study) -> Floats | None:
        if (column := study.plan.column("propensity")) is None:
            return None
        rows, chance = self.rows, study.numbers(self.rows, "data.propensity", column)
        is_impossible = rows.is_scored & rows.keys.answered & ~(chance > 1e-12)
        is_bad = (chance < 0) | (chance > 1) | is_impossible
        if is_bad.any():
            at = is_bad.argmax()
            complaint = (
                f"the propensity {chance[at]:g} is not a chance up to 1, which is above 0 for a "
                "verified row. Fix it, or estimate them all with data.propensity=null."
            )
            raise study.source.bad_row(column, rows.keys.row[at], complaint)
        return chance
