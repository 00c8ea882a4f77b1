"""The further sums of a job with data.judge: the same as any job's, over each of the `STRATA`."""

import dataclasses
from collections.abc import Mapping

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Mask
from calsweep.data.batch import Batch
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.judged import as_graded, is_graded
from calsweep.engine.score_sums import ScoreSums
from calsweep.stats.plan import Keeps, Plan
from calsweep.stats.summary import ALL, APPROVED, NOT_APPROVED, STRATA, Summary


class JudgedSums:
    def __init__(self, plan: Plan, fits: Calibrators | None) -> None:
        cells = {key: own for key, own in plan.keeps.cells.items() if key[0] in ("means", "bins")}
        bare = dataclasses.replace(
            plan, metrics={}, keeps=Keeps(plan.keeps.statistics, cells=cells)
        )
        census = plan.evaluated.census
        labelled = int(census.rows[Role.EVALUATED])
        rows = dict.fromkeys(STRATA, labelled) | {ALL: labelled + census.unlabelled}
        self._scorer = Scorer(bare, fits)
        self._sums = {name: ScoreSums(bare, self._scorer, rows[name]) for name in STRATA}

    def of_batch(self, batch: Batch) -> Summary:
        parts = {
            ALL: batch.narrowed(is_graded, as_graded, in_place=self._sums[ALL].is_fused),
            APPROVED: batch.narrowed(lambda keys: _has_label_and(keys, 1)),
            NOT_APPROVED: batch.narrowed(lambda keys: _has_label_and(keys, 0)),
        }
        return _of({name: self._summed(name, part) for name, part in parts.items() if part})

    def rest(self) -> Summary:
        return _of({name: sums.rest() for name, sums in self._sums.items()})

    def _summed(self, name: str, batch: Batch) -> Summary | None:
        sums = self._sums[name]
        if sums.is_fused:
            return sums.of_predictions(batch)
        return sums.of_scores(batch, self._scorer.score(batch), None)


def _has_label_and(keys: BatchKeys, verdict: int) -> Mask:
    return keys.has_role(Role.EVALUATED) & (keys.verdict == verdict)


def _of(strata: Mapping[str, Summary | None]) -> Summary:
    return Summary(strata={name: part for name, part in strata.items() if part})
