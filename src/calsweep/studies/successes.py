"""Runs of which some abstained. An abstention is no success, even if it has nothing to score."""

import numpy as np

from calsweep.keys import take
from calsweep.keys.slices import slices_of
from calsweep.read.columns import Indices, Mask
from calsweep.summary.rows import Calibrator
from calsweep.tally.view import SliceView, SummaryView


class Successes:
    def __init__(self, summary: SummaryView) -> None:
        rows, plan = summary.all_rows, summary.plan
        self._credits_handoffs = plan.config.of_study("abstention").credit_handoffs
        self.is_run = rows.is_scored | rows.keys.is_blank_abstention  # for each of all_rows
        self.keys = take(rows.keys, self.is_run)
        is_scored = rows.is_scored[self.is_run]
        self._scored, blank = np.flatnonzero(is_scored), np.flatnonzero(~is_scored)
        by_slice = slices_of(take(self.keys, blank), plan.slicings)
        self._blanks = {where: blank[members] for where, members in by_slice}

    def scored(self, part: SliceView) -> Indices:
        """Where the slice's rows are among the runs."""
        return self._scored[part.rows.index]

    def of(self, part: SliceView, calibrator: Calibrator) -> tuple[Indices, Mask]:
        """The slice's scored runs and then its blank abstentions, and which of them succeeded."""
        keys, success = part.rows.keys, part.scored(calibrator).correct
        success = success if self._credits_handoffs else success & keys.answered
        blanks = self._blanks.get(part.slice, self._scored[:0])
        if part.has_other_rows:  # as in a comparison, on the units that two models share
            blanks = blanks[np.isin(self.keys.unit[blanks], keys.unit)]
        failures = np.zeros(len(blanks), np.bool_)
        return np.append(self.scored(part), blanks), np.append(success, failures)
