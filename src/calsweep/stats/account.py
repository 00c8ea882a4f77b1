"""One account of the rows that were due, by model and slice, and of what became of them.

The gate, comparisons and the leaderboard all take from here what is missing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats, Mask
from calsweep.core.needs import FORECAST, Fate
from calsweep.data.keys import BatchKeys, Keys, Role
from calsweep.data.keys.judged import left_unlabelled
from calsweep.data.keys.roles import weights_due
from calsweep.data.keys.slices import Slice, SliceName
from calsweep.data.passes import Passes
from calsweep.io.read.listing import Listing
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary
from calsweep.stats.summary.sums import Sums

DUE = Role.EVALUATED, Role.UNSCORED, Role.REJECTED
# Among the sums, after the fates: the abstentions that have an answer, which is scored too; and the
# rows of a file of labels that have no prediction.
_WITHHELD, _ABSENT, _CELLS = range(len(Fate), len(Fate) + 3)
_FATES = "fates", None  # among the sums of a loop


class Absent(NamedTuple):
    """What other models have of a slice, and this one lacks."""

    rows: int = 0
    units: int = 0
    share: float = 0  # of all that was due


Absences = Mapping[SliceName, Absent]
OF_OUTSIDE = "\0"  # before the `by` of a slice's name, for its rows of data.ood


def due_weights(plan: Plan, keys: BatchKeys | Keys) -> Floats:
    return weights_due(keys, plan.evaluated.census.weight_range[1])


def count_fates(plan: Plan, passes: Passes, summary: Summary | None) -> dict[int, Floats] | None:
    """Sum the rows and weights [2, slices, fates] of each slicing, as the keys have them.

    All ranks must call it. It gives None if every row was scored, and on ranks but the first.
    """
    census = plan.evaluated.census
    if plan.source.is_part:
        return _fates_of_parts(plan, summary) if summary else None
    has_dropped = summary and summary.graded.dropped
    unscored = [Role.REJECTED] if plan.has_judge else list(DUE[1:])
    is_short = census.rows[unscored].any() or census.without_answer or has_dropped
    is_short = is_short or census.left_unlabelled or owes_even_repeats(plan)
    if plan.source.ranks.least(not is_short, "whether all rows were scored"):
        return None
    return _fates_by_keys(plan, passes)


def fates_of_part(plan: Plan, passes: Passes) -> Summary | None:
    """Keep the fates of a loop's part, if rows may be dropped. All ranks must call it."""
    by_keys = _fates_by_keys(plan, passes) if plan.drops_invalid else None
    if not by_keys:
        return None
    summary = Summary.empty(plan.slicings)
    for number, fates in by_keys.items():
        of_a_loop = fates[..., :_ABSENT]
        table = np.ascontiguousarray(of_a_loop.T).reshape(-1, 2)  # with a cell for each fate
        summary.slicings[number].sums[_FATES] = Sums(len(plan.slicings[number]), 1, None, table)
    return summary


def _fates_by_keys(plan: Plan, passes: Passes) -> dict[int, Floats] | None:
    def of_keys(keys: BatchKeys) -> dict[int, Floats]:
        fates, weights, sums = _fates(keys), due_weights(plan, keys), {}
        if plan.source.listing:
            fates[keys.numbers >= plan.source.rows] = _ABSENT
        owed = _repeats_owed(plan, keys, fates == _ABSENT)
        is_left = left_unlabelled(plan.source, keys)
        for slicing in plan.slicings:
            codes, size = keys.slice_codes(slicing.number), len(slicing)
            cells = codes.astype(np.int64) * _CELLS + fates
            both = [np.bincount(cells, terms, size * _CELLS) for terms in (None, weights)]
            sums[slicing.number] = table = np.array(both, float).reshape(2, size, -1)
            if owed is not None:
                table[1, :, _ABSENT] += np.bincount(codes, owed * weights, size)
            if is_left is not None and plan.source.listing:  # each stands for rows not drawn
                left = np.bincount(codes, is_left * weights, size)
                table[1, :, Fate.UNLABELLED] += left / plan.source.listing.listed_share
        return sums

    return passes.fold_keys(DUE, of_keys, "the rows that were due")


def _fates_of_parts(plan: Plan, summary: Summary) -> dict[int, Floats] | None:
    """Read the fates that the parts have kept. A state of version 1 has only their counts, and any
    model may then have had all of the invalid rows."""
    census = plan.evaluated.census
    if not (invalid := census.rows[Role.REJECTED] + summary.dropped):
        return None
    fates = {}
    for number, part in summary.slicings.items():
        rows, weight = part.sizes.rows, part.sizes.weight
        fates[number] = np.zeros((2, len(rows), _CELLS))
        kept = part.sums[_FATES].all_entries() if _FATES in part.sums else None
        if kept and kept.terms[0].sum() == census.rows[list(DUE)].sum():
            fates[number][:, kept.group, kept.cell] = kept.terms
        else:
            lost = census.slices[number].counts - rows if number else invalid
            mean_weight = np.where(rows, weight, 1) / rows.clip(1)
            fates[number][..., Fate.INVALID] = lost * np.array([np.ones(len(rows)), mean_weight])
    return fates


def _fates(keys: BatchKeys) -> np.ndarray:
    abstained = False if keys.abstained is None else keys.abstained
    unanswered = False if keys.unanswered is None else keys.unanswered
    is_unscored = keys.has_role(Role.UNSCORED)
    cases = {
        Fate.INVALID: keys.has_role(Role.REJECTED),
        Fate.ABSTAINED: is_unscored & abstained,
        Fate.UNANSWERED: is_unscored & unanswered,
        Fate.UNLABELLED: is_unscored & (keys.verdict is None),
        _WITHHELD: abstained,
    }
    return np.select(list(cases.values()), list(map(int, cases)), int(Fate.SCORED))


def _repeats_owed(plan: Plan, keys: BatchKeys, is_absent: Mask) -> Floats | None:
    """Give the further rows [n] that each leaves absent, where a file of labels is joined.

    Each of its rows is due as often as a model has any, so repeats of easy ones gain nothing.
    """
    file, most = plan.source.listing, plan.evaluated.census.most_repeats
    if file is None or most is None:
        return None
    owed = most[keys.models] / file.repeats_of(keys.numbers).clip(1) - 1
    return np.asarray(owed if owes_even_repeats(plan) else owed * is_absent)


def owes_even_repeats(plan: Plan) -> bool:
    """Whether uneven repeats count as missing. A study of units, as of turns, expects them."""
    return plan.evaluated.census.has_uneven_repeats and plan.gate.is_set and not plan.needs.unit


class Account:
    def __init__(
        self,
        plan: Plan,
        summary: Summary,
        by_keys: Mapping[int, Floats] | None,
        absences: Absences,
        by_unit: Floats | None = None,
        units: Floats | None = None,
    ) -> None:
        """Join the summary's counts with those of `count_fates`, and of unit_accuracy.py.

        `by_keys`, from the former, knows nothing of invalid predictions.
        """
        self._plan, self._every_absence, self.by_unit, self.units = plan, absences, by_unit, units
        self.absences = {n: absences[n] for n in absences if not n[1].startswith(OF_OUTSIDE)}
        # Judges vote on items with no label, which are not due to be scored.
        self._unlabelled = [] if plan.needs.unlabelled_elsewhere else [Fate.UNLABELLED]
        self._sums: list[Floats] = []
        self._labelled = [part.sizes.rows for part in summary.slicings.values()]
        for number, part in summary.graded.slicings.items():
            scored = np.array([part.sizes.rows, part.sizes.weight], float)
            sums = by_keys[number].copy() if by_keys else np.zeros((*scored.shape, _CELLS))
            lost = sums[..., Fate.SCORED] + sums[..., _WITHHELD] - scored
            sums[..., Fate.INVALID] += np.where(lost[0] > 0, lost.clip(min=0), 0)
            sums[..., Fate.SCORED] = scored
            if plan.has_judge:
                sums[1, :, Fate.SCORED] = (scored[1] - sums[1, :, Fate.UNLABELLED]).clip(min=0)
            self._sums.append(sums)
        self.is_whole = not by_keys and not self.absences
        if plan.source.listing:
            self._spread_the_absent(plan.source.listing)

    def _spread_the_absent(self, file: Listing) -> None:
        """Charge each slice with all absent rows, if only a prediction could have placed them."""
        for slicing in self._plan.slicings:
            if not set(slicing.columns) <= {*file.columns, *self._plan.by}:
                models = [where.model for where in slicing.slices]
                self._sums[slicing.number][1, :, _ABSENT] = self._sums[0][1, models, _ABSENT]

    def missing(self, where: Slice, counted: Collection[Fate] = ()) -> float:
        """Return the share of the weight that was due, of which a figure knows nothing.

        `counted` are the fates that it counts beside the scored rows. A classifier may abstain.
        """
        if self.is_whole:
            return 0
        if where.model >= self._plan.models.size:  # such as a panel of them all
            return max(self.missing(whole, counted) for whole in self._plan.slicings[0].slices)
        absent = self.absences.get(where.name, Absent()).share
        return 1 - (1 - self.missing_of_its_own(where, counted)) * (1 - absent)

    def missing_of_its_own(self, where: Slice, counted: Collection[Fate] = ()) -> float:
        """Return the share that is `missing`, without what only other models have."""
        weights = self._of(where)[1]
        known = {Fate.SCORED, *counted}
        if Fate.UNANSWERED in counted:
            known.add(Fate.ABSTAINED)
        unknown = {Fate.UNANSWERED, Fate.INVALID, _ABSENT, *self._unlabelled} - known
        if FORECAST in self._plan.kind.offers:  # it has no accuracy that would pay for these
            known, unknown = {Fate.SCORED}, unknown | {Fate.UNANSWERED, Fate.ABSTAINED}
        lacking = weights[list(unknown)].sum()
        return float(lacking and lacking / (lacking + weights[list(known)].sum()))

    def absent_outside(self, where: Slice) -> float:
        """Return the share of a slice's rows from outside that only other models have."""
        return self._every_absence.get(
            (where.model, OF_OUTSIDE + where.by, where.value), Absent()
        ).share

    def scored(self, where: Slice) -> int:
        """Count a slice's rows that have a score and a true outcome."""
        if where.model >= self._plan.models.size or not self._of(where)[0, Fate.SCORED]:
            return 0
        return int(self._labelled[where.slicing][where.code if where.slicing else where.model])

    def rows_a_label(self, where: Slice) -> float:
        """Give how many of a slice's scored rows there are for each with a true outcome."""
        labelled = self.scored(where) if self._plan.has_judge else 0
        return float(self._of(where)[0, Fate.SCORED] / labelled) if labelled else 1

    def share_left_unlabelled(self, where: Slice) -> float:
        """Give the share of a judge's rows for which their sample has an empty label."""
        scored, left = self._of(where)[1, [Fate.SCORED, Fate.UNLABELLED]]
        return float(left and left / (scored + left))

    def empty_slices(self) -> Iterator[Slice]:
        """Yield the slices that were due, and have no scored row with a true outcome."""
        for slicing in self._plan.slicings[1:]:
            if self._plan.has_judge and self._plan.kind.truth_column in slicing.columns:
                continue  # the rows with no label are its null slice
            due = [Fate.SCORED, Fate.UNANSWERED, Fate.INVALID, _ABSENT, *self._unlabelled]
            if self._plan.evaluated.reader.abstained not in slicing.columns:
                due.append(Fate.ABSTAINED)
            rows = self._sums[slicing.number][0]
            is_empty = (self._labelled[slicing.number] == 0) & rows[:, due].any(axis=1)
            yield from (slicing.slices[code] for code in np.flatnonzero(is_empty))
        yield from self.absent_slices()

    def absent_slices(self) -> Iterator[Slice]:
        own = {where.name for slicing in self._plan.slicings for where in slicing.slices}
        return (Slice(*name) for name in self.absences if name not in own)

    def absent_sources(self) -> Iterator[Slice]:
        """Yield the slices whose rows from outside only other models have."""
        for (model, by, value), absent in self._every_absence.items():
            where = Slice(model, by.removeprefix(OF_OUTSIDE), value)
            if by.startswith(OF_OUTSIDE) and absent.share == 1:
                yield where

    def counts(self, where: Slice) -> dict[str, Any]:
        """Count a slice's rows, by the columns of the table `account`."""
        rows = self._of(where)[0].astype(np.int64)
        withheld = min(rows[_WITHHELD], rows[Fate.SCORED])
        rows[[Fate.SCORED, Fate.ABSTAINED]] += -withheld, withheld
        counts = {fate.name.lower(): int(rows[fate]) for fate in Fate}
        counts["absent"] = int(rows[_ABSENT]) + self.absences.get(where.name, Absent()).rows
        return {"due": sum(counts.values()), **counts}

    def _of(self, where: Slice) -> Floats:
        """Return a slice's sums [2, fates], or the whole's if no slicing has it (if discovered)."""
        if not where.slicing and where.name in self.absences and not where.is_whole:
            return np.zeros((2, _CELLS))
        return self._sums[where.slicing][:, where.code if where.slicing else where.model]
