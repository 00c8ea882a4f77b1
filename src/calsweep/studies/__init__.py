"""Questions that go beyond single metrics. Each study is one module, and one line of this table."""

from calsweep.studies.drift import Drift
from calsweep.studies.judges import Judges
from calsweep.studies.robustness import Robustness
from calsweep.studies.study import Study
from calsweep.studies.tail import Tail

STUDIES: dict[str, type[Study]] = {
    "tail": Tail,
    "drift": Drift,
    "robustness": Robustness,
    "judges": Judges,
}
