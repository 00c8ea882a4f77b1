"""Runs of which some abstained. An abstention is no success, even if it has nothing to score."""

import numpy as np

from calsweep.keys import Keys, concatenate
from calsweep.keys.slices import slices_of
from calsweep.read.columns import Mask
from calsweep.summary.rows import Calibrator
from calsweep.tally.view import SliceView, SummaryView


class Successes:
    def __init__(self, summary: SummaryView) -> None:
        rows, plan = summary.all_rows, summary.plan
        self._credits_handoffs = plan.config.of_study("abstention").credit_handoffs
        blank = rows[rows.keys.is_blank_abstention]
        self._blanks = {
            where: blank[members].keys for where, members in slices_of(blank.keys, plan.slicings)
        }

    def of(self, part: SliceView, calibrator: Calibrator) -> tuple[Keys, Mask]:
        """The slice's scored runs and then its blank abstentions, and which of them succeeded."""
        keys, success = part.rows.keys, part.scored(calibrator).correct
        success = success if self._credits_handoffs else success & keys.answered
        if (blanks := self._blanks.get(part.slice)) is None:
            return keys, success
        return concatenate([keys, blanks]), np.append(success, np.zeros(len(blanks), np.bool_))
