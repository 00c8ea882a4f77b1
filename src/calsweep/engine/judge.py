"""The stage after measuring, in which the gate gives its verdicts."""

import functools
import operator
from collections.abc import Sequence

from calsweep.core.monitor import Monitor
from calsweep.engine.measurements import Measurements
from calsweep.gate.verdicts import Verdicts
from calsweep.stats.bootstrap import Bootstrap
from calsweep.studies.study import Study


def judge(measured: Measurements, studies: Sequence[Study]) -> Verdicts:
    """Give the verdicts. If those on the models only screen them, a second round follows."""
    verdicts = Verdicts(measured.checks)
    _settle(verdicts, measured.plan.bootstrap)
    if measured.plan.needs.screens:
        left_out = verdicts.make_advisory()
        for study in studies:
            for result in study.after_screening(left_out):
                measured.add(result)
        _settle(verdicts, measured.plan.bootstrap)
    measured.checks.require_a_result_for_each_rule()
    return verdicts


def record_verdicts(
    measured: Measurements, verdicts: Verdicts, if_credited: Verdicts | None, monitor: Monitor
) -> None:
    """Fill the table `gates`, and warn of doubts. `if_credited` has hand-offs counted as right."""
    if if_credited and verdicts.doubt_where_unlike(if_credited):
        monitor.warn(
            "Some abstentions have a successful outcome, and the gate depends on what that means. "
            "If handing off was the right action, set abstention.credit_handoffs=true. If only the "
            "answer withheld was right, set it to false."
        )
    monitor.warn(*measured.cautions.warnings(), *verdicts.warnings())
    monitor.notes += measured.cautions.notes()
    for row in verdicts.rows:
        measured.tables.gates.add(**row)


def _settle(verdicts: Verdicts, usual: Bootstrap) -> None:
    """Measure again, with stricter draws, the few figures that the gate has doubts about."""
    # The checks of a family share their draws, and those of a slice their values.
    stricter = functools.lru_cache(1)(usual.stricter)
    measured = functools.lru_cache(1)(operator.call)
    for doubt in verdicts.doubts():
        subject, key = doubt.pending[:2]
        assert subject.again
        strict = stricter(1 - 2 * doubt.chance, doubt.resamples)
        values = measured(subject.again, subject.slice, key.metric, strict)
        verdicts.resolve(doubt, values[key], strict)
    verdicts.settle()
