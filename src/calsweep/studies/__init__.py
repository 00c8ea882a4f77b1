"""Questions that go beyond single metrics. Each study is one module, and one line of this table."""

from collections.abc import Collection

from calsweep.core.needs import Needs, Traits
from calsweep.core.settings import Config
from calsweep.stats.judged.metrics import OF_THE_JUDGE
from calsweep.stats.metrics import METRICS
from calsweep.studies.abstention import Abstention
from calsweep.studies.conformal import Conformal
from calsweep.studies.discover import Discover
from calsweep.studies.drift import Drift
from calsweep.studies.evidence import Evidence
from calsweep.studies.judges import Judges
from calsweep.studies.monitoring import Monitoring
from calsweep.studies.ood import Ood
from calsweep.studies.repeats import Repeats
from calsweep.studies.robustness import Robustness
from calsweep.studies.routing import Routing
from calsweep.studies.severity import Severity
from calsweep.studies.study import Study
from calsweep.studies.tail import Tail
from calsweep.studies.verification import Verification

STUDIES: dict[str, type[Study]] = {
    study.name: study
    for study in (
        *(Tail, Drift, Robustness, Repeats, Severity, Abstention, Routing, Verification),
        *(Evidence, Discover, Conformal, Ood, Judges, Monitoring),
    )
}


def needs_by_study(config: Config) -> dict[str, Needs]:
    return {name: STUDIES[name].needs(config) for name in config.studies}


def flags_of(studies: Collection[str]) -> list[str]:
    return [study.flag for name, study in STUDIES.items() if name in studies and study.flag]


def traits_with(studies: Collection[str]) -> dict[str, Traits]:
    """Gather the traits of every metric, and of the figures that these studies give."""
    traits: dict[str, Traits] = {**METRICS, **OF_THE_JUDGE}
    for name in STUDIES:
        if name in studies:
            traits |= STUDIES[name].metrics
    return traits


HIGHER_IS_BETTER = {
    name for name, traits in traits_with(STUDIES).items() if traits.better == "higher"
}
