"""Questions that go beyond single metrics. Each study is one module, and one line of this table."""

import functools

from calsweep.stats.account import Fate
from calsweep.stats.metrics import METRICS, OF_CALIBRATION
from calsweep.studies.abstention import Abstention
from calsweep.studies.conformal import Conformal
from calsweep.studies.discover import Discover
from calsweep.studies.drift import Drift
from calsweep.studies.evidence import Evidence
from calsweep.studies.judges import Judges
from calsweep.studies.repeats import Repeats
from calsweep.studies.robustness import Robustness
from calsweep.studies.routing import Routing
from calsweep.studies.severity import Severity
from calsweep.studies.study import Study
from calsweep.studies.tail import Tail
from calsweep.studies.verification import Verification

STUDIES: dict[str, type[Study]] = {
    "tail": Tail,
    "drift": Drift,
    "robustness": Robustness,
    "repeats": Repeats,
    "severity": Severity,
    "abstention": Abstention,
    "routing": Routing,
    "verification": Verification,
    "evidence": Evidence,
    "discover": Discover,
    "conformal": Conformal,
    "judges": Judges,  # last, as they are screened on all that the others have found
}

# The metrics that are compared, each with its better direction if it has one.
COMPARED = {name: metric.better for name, metric in METRICS.items()} | {
    name: better for study in STUDIES.values() for name, better in study.compared.items()
}
HIGHER_IS_BETTER = {name for name, better in COMPARED.items() if better == "higher"}.union(
    *(study.higher_is_better for study in STUDIES.values())
)

CALIBRATION = OF_CALIBRATION.union(*(study.of_calibration for study in STUDIES.values()))


@functools.cache
def fates_counted(metric: str) -> set[Fate]:
    """The rows that a metric counts beside the scored ones."""
    pairs = (pair for study in STUDIES.values() for pair in study.counts.items())
    fates = {fate for fate, names in pairs if metric in names}
    return fates | ({Fate.UNANSWERED} if metric == "accuracy" else set())
