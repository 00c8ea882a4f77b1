"""How often a report's opening calls a model, or one of its 20 slices, miscalibrated.

python -m simulations.report_errors [--trials 2000]
"""

import sys
import warnings

import numpy as np

import calsweep
from calsweep.report.diagnosis import Diagnosis
from calsweep.report.view import View
from common.report import Aims, markdown, read_sizes
from common.trials import MOST_ERRORS, answers, over

ROWS, SLICES = 4000, 20
FAULTS = {"none": (0, 0), "0.03 everywhere": (0.03, 0.03), "0.2 in one slice": (0, 0.2)}


def rates(fault: str, trials: int) -> dict[str, float]:
    rng, found, unit = np.random.default_rng(0), [], np.arange(ROWS)
    gap = np.array(FAULTS[fault])[(unit % SLICES == 0).astype(int)]
    warnings.simplefilter("ignore")
    for trial in range(trials):
        settings = ["slices=part", "calibrators=none", "metrics=[gap,ece]", "device=cpu"]
        data = answers(rng, unit, gap, (0.5, 1), part=unit % SLICES)
        results = calsweep.evaluate(data=data, overrides=[*settings, f"bootstrap.seed={trial}"])
        shown = Diagnosis(View(results))
        found.append([shown.whole.side is not None, bool(shown.slices)])
    return dict(zip(("overall", "a slice"), np.mean(found, axis=0), strict=True))


def main() -> int:
    table, aims = over(rates, read_sizes(__doc__, trials=2000).trials, fault=FAULTS), Aims()
    print(markdown(table, 3))
    aims.at_most("slices named in vain", table["a slice"][:2].max(), MOST_ERRORS)
    aims.at_most("calibrated models that are called off", table["overall"][0], MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
