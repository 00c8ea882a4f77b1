"""A job's rows with those from outside the distribution, which no other view has."""

import dataclasses

import numpy as np

from calsweep.core.arrays import Indices
from calsweep.data.keys import Role
from calsweep.data.keys.slices import Slice, slices_of
from calsweep.stats.account import due_weights
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary.rows import Rows


def keeping_rows(plan: Plan) -> Plan:
    """Copy a plan, as if it kept every row with its level."""
    keeps = dataclasses.replace(plan.keeps, levels=True, rows=True, merged=None)
    return dataclasses.replace(plan, keeps=keeps)


class WithOutside(SummaryView):
    """Each slice has its own rows of both sides.

    But if no slice of a column has both, it names where rows came from. Each of its slices from
    outside then has all of its model's rows inside, and its other slices are left out.
    """

    has_sums = False

    def __init__(self, view: SummaryView, rows: Rows) -> None:
        super().__init__(keeping_rows(view.plan), view.summary, view.account, view.fitted, None)
        self.all_rows, self.blanks = rows, {}
        is_outside = rows.keys.has_role(Role.OUTSIDE)
        every = dict(slices_of(rows.keys, self.plan.slicings))
        sides = {where: np.unique(is_outside[members]) for where, members in every.items()}
        mixed = {0} | {where.slicing for where in every if len(sides[where]) == 2}
        self._members: dict[Slice, Indices] = {}
        for where, members in every.items():
            if where.slicing in mixed:
                self._members[where] = members
            elif sides[where][0]:
                whole = every[self.plan.slicings[0].slices[where.model]]
                self._members[where] = np.append(whole[~is_outside[whole]], members)

    def rows_in(self, where: Slice) -> int:
        members = self._members.get(where)
        return 0 if members is None else int(self.all_rows.is_valid[members].sum())

    def rows_of(self, where: Slice) -> Rows:
        members = self._members[where]
        return self.all_rows[members[self.all_rows.is_valid[members]]]

    def missing(self, where: Slice) -> float:
        """Give the share of a slice's rows that is missing, beside what the account has of it."""
        rows = self.all_rows[self._members[where]]
        is_outside, weights = rows.keys.has_role(Role.OUTSIDE), due_weights(self.plan, rows.keys)
        outside = weights[is_outside].sum()
        invalid = weights[is_outside & ~rows.is_valid].sum()
        absent = self.account.absent_outside(where)
        if absent == 1:
            return 1
        lacking = outside * absent / (1 - absent)
        share = float((invalid + lacking) / (weights.sum() + lacking))
        if not super().rows_in(where):  # the rows inside are the whole model's
            share += (1 - share) * self.account.missing(self.plan.slicings[0].slices[where.model])
        return share
