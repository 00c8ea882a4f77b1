"""Coverage and width on 32 documents under each `bootstrap.guard`, beside an ordinary bootstrap.

    python -m simulations.guard_width [--trials 500]

A document has its own chance of a right answer. A rival model loses some of those that are right.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import LEAST_COVERAGE, covered, over, simulate

DOCUMENTS, _RESAMPLES, _STATED, _LOST = 32, 2000, 0.8, 0.06

Draw = Callable[[np.random.Generator], np.ndarray]


class Corpus(NamedTuple):
    accuracy: float
    chances: Draw
    sizes: Draw = lambda rng: rng.integers(30, 81, DOCUMENTS)
    is_weighted: bool = False


def _usual(rng: np.random.Generator) -> np.ndarray:
    return rng.beta(28, 12, DOCUMENTS)


USUAL = {
    "30 to 80 rows": Corpus(0.7, _usual),
    "with weights": Corpus(0.7, _usual, is_weighted=True),
    "lognormal sizes": Corpus(0.7, _usual, lambda rng: 1 + rng.lognormal(3.5, 1, DOCUMENTS) // 1),
    "98% right": Corpus(0.98, lambda rng: rng.beta(98, 2, DOCUMENTS)),
}
HARD = {
    "all right or all wrong": Corpus(0.95, lambda rng: 1.0 * (rng.random(DOCUMENTS) < 0.95)),
    "2% wholly wrong": Corpus(0.882, lambda rng: 0.9 * (rng.random(DOCUMENTS) < 0.98)),
}


def documents(rng: np.random.Generator, corpus: Corpus) -> pl.DataFrame:
    unit = np.arange(DOCUMENTS).repeat(corpus.sizes(rng).astype(int))
    right = rng.random(len(unit)) < corpus.chances(rng)[unit]
    weight = rng.lognormal(size=len(unit)) if corpus.is_weighted else 1.0
    rows = pl.DataFrame({"id": unit, "weight": weight, "confidence": _STATED})
    outcomes = {"model": right, "rival": right & (rng.random(len(unit)) > _LOST)}
    return pl.concat(
        rows.with_columns(model=pl.lit(name), correct=correct) for name, correct in outcomes.items()
    )


def ordinary(rng: np.random.Generator, sample: pl.DataFrame) -> pl.DataFrame:
    """Percentiles over documents that are drawn with replacement."""
    totals = sample.group_by("id", "model", maintain_order=True).agg(
        pl.sum("weight"), right=pl.col("weight").dot(pl.col("correct").cast(float))
    )
    counts = rng.multinomial(DOCUMENTS, [1 / DOCUMENTS] * DOCUMENTS, _RESAMPLES)
    model, rival = (
        counts @ own["right"].to_numpy() / (counts @ own["weight"].to_numpy())
        for own in totals.partition_by("model")
    )
    figures = {"accuracy": model, "difference": rival - model}
    rows = [(name, *np.quantile(drawn, [0.025, 0.975])) for name, drawn in figures.items()]
    return pl.DataFrame(rows, ["figure", "ci_low", "ci_high"], orient="row")


def intervals(name: str, figure: str, trials: int) -> dict[str, Any]:
    corpus, rng = (USUAL | HARD)[name], np.random.default_rng(1)
    samples = [documents(rng, corpus) for _ in range(trials)]
    found = {"ordinary": pl.concat(ordinary(rng, each) for each in samples).filter(figure=figure)}
    settings = ["data={by:[trial,model],id:id}", "metrics=accuracy", "compare.baseline=model"]
    if corpus.is_weighted:
        settings.append("data.weight=weight")
    table, model = ("metrics", "model") if figure == "accuracy" else ("comparisons", "rival")
    for guard in "unit", "row":
        again, own = iter(samples), [*settings, f"bootstrap.guard={guard}"]
        figures = simulate(lambda _, again=again: next(again), own, trials, table)
        found[guard] = figures.filter(metric="accuracy", model=model)
    truth = corpus.accuracy * (1 if figure == "accuracy" else -_LOST)
    widths = {key: (own["ci_high"] - own["ci_low"]).mean() for key, own in found.items()}
    return {f"{key} covers": covered(own, truth) for key, own in found.items()} | {
        f"{guard} width": widths[guard] / widths["ordinary"] for guard in ("unit", "row")
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    table = over(intervals, trials, documents=USUAL | HARD, figure=["accuracy", "difference"])
    print(f"{trials:,} trials. Widths are multiples of the ordinary bootstrap's.")
    print(markdown(table, 2))
    usual = table.filter(pl.col("documents").is_in(list(USUAL)))
    for documents, figure, width in usual.select("documents", "figure", "row width").rows():
        aims.at_most(f"the width under row, {documents}, {figure}", width, 1.3)
    aims.at_least("the lowest coverage under row", usual["row covers"].min(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
