"""How often the intervals of the study ood, of entropy and of mutual information hold the truth.

python -m simulations.ood_coverage [--trials 1000]

Scores outside are normal, and higher by a shift. In a pair, the second model's shift is a fifth
smaller, and it shares most of its noise with the first. Units share half of their rows' variance.
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from scipy import integrate, special, stats

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, covered, over, simulate

SIZES = (60, 30), (300, 300), (3000, 90), (90, 3000)  # rows inside, and outside
SHIFTS, SMALLER = (0, 1.5, 4), 0.8
MEMBERS, CLASSES = 5, 4


def noise(rng: np.random.Generator, unit: np.ndarray, *shape: int) -> np.ndarray:
    shared = rng.standard_normal((unit.max() + 1, *shape))[unit]
    return np.asarray((shared + rng.standard_normal((len(unit), *shape))) / 2**0.5)


def truths(shift: float, inside_share: float) -> dict[str, float]:
    def precision(recall: float) -> float:
        false = special.ndtr(special.ndtri(recall) - shift)
        return inside_share * recall / (inside_share * recall + (1 - inside_share) * false)

    return {
        "ood_auroc": special.ndtr(shift / 2**0.5),
        "ood_fpr95": stats.norm.cdf(stats.norm.ppf(0.95), shift),
        "ood_aupr": integrate.quad(precision, 0, 1)[0],
    }


def two_models(
    rows_a_unit: int, sizes: tuple[int, int], shift: float, rng: np.random.Generator
) -> pl.DataFrame:
    number = np.arange(sum(sizes))
    unit, is_outside = number // rows_a_unit, number >= sizes[0]
    first = noise(rng, unit)
    second = 0.8 * first + 0.6 * noise(rng, unit)
    shared = pl.DataFrame({"id": unit, "weight": rng.lognormal(size=len(unit)), "ood": is_outside})
    scores = {"old": first + shift * is_outside, "new": second + SMALLER * shift * is_outside}
    return pl.concat(
        shared.with_columns(score=own, correct=True, model=pl.lit(name))
        for name, own in scores.items()
    )


def detection(design: str, sizes: tuple[int, int], shift: float, trials: int) -> dict[str, float]:
    rows_a_unit, settings = DESIGNS[design]
    own = ["studies=ood", "data.uncertainty=score", "metrics=accuracy", "data.by=[trial,model]"]
    draw = partial(two_models, rows_a_unit, sizes, shift)
    found = simulate(
        draw, [*settings, *own, "compare.baseline=old"], trials, "metrics", "comparisons"
    )
    alone, paired = (
        found.filter(pl.col("compared").is_null(), model="old"),
        found.filter(compared="model"),
    )
    old, new = (truths(one, sizes[0] / sum(sizes)) for one in (shift, SMALLER * shift))
    figures = {name: covered(alone.filter(metric=name), old[name]) for name in old}
    return figures | {
        f"{name}, paired": covered(paired.filter(metric=name), new[name] - old[name])
        for name in old
    }


def members(rows_a_unit: int, rows: int, spread: float, rng: np.random.Generator) -> pl.DataFrame:
    unit = np.arange(rows) // rows_a_unit
    logits = spread * noise(rng, unit, 1, CLASSES) + noise(rng, unit, MEMBERS, CLASSES)
    return pl.DataFrame(
        {"logits": logits, "label": 0, "id": unit, "weight": rng.lognormal(size=rows)}
    )


def uncertainty(design: str, rows: int, spread: float, trials: int) -> dict[str, float]:
    rows_a_unit, settings = DESIGNS[design]
    own = ["data.members=true", "metrics=[entropy,mutual_information]"]
    found = simulate(
        partial(members, rows_a_unit, rows, spread), [*settings, *own], trials, "metrics"
    )
    many = members(1, 1_000_000, spread, np.random.default_rng(1))["logits"].to_numpy()
    chances = special.softmax(many, axis=2)
    entropy = special.entr(chances.mean(axis=1)).sum(axis=1).mean()
    true = {
        "entropy": entropy,
        "mutual_information": entropy - special.entr(chances).sum(axis=2).mean(),
    }
    return {name: covered(found.filter(metric=name), true[name]) for name in true}


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=1000).trials, Aims()
    for table in (
        over(detection, trials, design=DESIGNS, sizes=SIZES, shift=SHIFTS),
        over(uncertainty, trials, design=DESIGNS, rows=(60, 3000), spread=(1, 20)),
    ):
        figures = table.columns[3:]
        print(markdown(table.group_by("design", maintain_order=True).agg(pl.min(*figures)), 3))
        for name in figures:
            aims.at_least(f"the least coverage of {name}", table[name].min(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
