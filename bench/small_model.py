"""Both Inspect tasks on a small real model, which it downloads, scored by probabilities.

python bench/small_model.py [--chains 60] [--turns 6]
"""

import sys
import tempfile
import warnings
from typing import Any

import inspect_ai
import polars as pl

import calsweep
from calsweep.harness.importers.inspect_logs import Choices, import_inspect
from report import markdown, read_sizes

MODEL = "hf/HuggingFaceTB/SmolLM2-360M-Instruct"
OF_EVIDENCE = (
    *("accuracy", "calibration_gap", "normalised_error", "sycophancy_inflation"),
    *("barnum_acceptance", "abstention_rate", "unparsed_rate"),
)


def measured(task: str, **arguments: Any) -> tuple[pl.DataFrame, calsweep.Results]:
    with tempfile.TemporaryDirectory() as folder:
        inspect_ai.eval(
            f"calsweep/{task}",
            MODEL,
            model_args={"do_sample": False, "dtype": "float32", "device": "cpu"},
            task_args={"scoring": "probabilities", **arguments},
            log_dir=f"{folder}/logs",
            display="none",
            ctl_server=False,
        )
        file = f"{folder}/rows.parquet"
        import_inspect(f"{folder}/logs", file, None, True, Choices(None, None, None))
        return pl.read_parquet(file), calsweep.run(file, f"{folder}/results")


def shown(figures: pl.DataFrame, **where: Any) -> str:
    value, low, high = figures.filter(slice="all", **where)["value", "ci_low", "ci_high"].row(0)
    return "null" if value is None else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def evidence() -> list[str]:
    rows, results = measured("evidence")
    pairs = rows.pivot("evidence", index="pair", values="rating")
    return [
        f"{(pairs['strong'] > pairs['thin']).sum()} of {len(pairs)}",
        f"{rows['rating'].min():.2f} to {rows['rating'].max():.2f}",
        *(shown(results.metrics, metric=name) for name in OF_EVIDENCE),
    ]


def main() -> int:
    sizes = read_sizes(__doc__, chains=60, turns=6)
    warnings.simplefilter("ignore")
    names = ["pairs with strong above thin", "ratings", *(f"`{name}`" for name in OF_EVIDENCE)]
    columns = {"paired evidence": evidence()}
    print(markdown(pl.DataFrame({"": names} | columns), 3), flush=True)

    _, results = measured("memory_loop", chains=sizes.chains, turns=sizes.turns)
    figures = {f"`{name}`": {"metric": name} for name in ("accuracy", "confidence", "drift_trend")}
    for turn in 1, sizes.turns:
        figures[f"`turn_gap` at {turn}"] = {"metric": "turn_gap", "param": turn}
    table = [
        {"": name}
        | {arm: shown(results.metrics, arm=arm, **where) for arm in ("control", "loop")}
        | {"loop minus control": shown(results.comparisons, **where)}
        for name, where in figures.items()
    ]
    print(markdown(pl.DataFrame(table), 3))
    return 0


if __name__ == "__main__":
    sys.exit(main())
