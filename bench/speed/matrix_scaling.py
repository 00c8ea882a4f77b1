"""`matrix` and `dirichlet` beside probmetrics' structured matrix scaling: held-out NLL, and time.

python -m speed.matrix_scaling [FILE ...]

Each file has `logits` and `label`, with a `split` of val and test, or a `fold`. With no file,
logits of 100 and 1,000 classes are simulated. Both sides fit, and score the held-out rows. Ours
also gives intervals, and with folds one more fit. `best` is paired with temperature scaling.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from probmetrics.calibrators import get_calibrator
from scipy.special import softmax

import calsweep
from common.files import logits_and_labels
from common.report import Aims, hardware, markdown, medians

OURS, MOST_NLL = ("matrix", "dirichlet"), 1.01


def simulated(classes: int, rows: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    logits, labels = logits_and_labels(rows, classes, rng)
    logits += rng.standard_normal(classes, np.float32)
    split = np.where(np.arange(rows) % 2, "test", "val")
    return pl.DataFrame({"logits": logits, "label": labels, "split": split})


def theirs(frame: pl.DataFrame) -> float:
    chances = softmax(frame["logits"].to_numpy().astype(float), axis=1)
    labels, losses = frame["label"].to_numpy().astype(int), []
    if "split" in frame.columns:
        held_out = [frame["split"] == "test"]
    else:
        held_out = [frame["fold"] == fold for fold in frame["fold"].unique()]
    for is_new in map(np.asarray, held_out):
        scaling = get_calibrator("sms").fit(chances[~is_new], labels[~is_new])
        calibrated = scaling.predict_proba(chances[is_new])
        losses.append(-np.log(calibrated[np.arange(len(calibrated)), labels[is_new]]))
    return float(np.concatenate(losses).mean())


def job(frame: pl.DataFrame, *settings: str) -> calsweep.Results:
    folds = [] if "split" in frame.columns else ["split.fold_column=fold"]
    return calsweep.evaluate(data=frame, overrides=[*settings, *folds, "metrics=nll", "device=cpu"])


def ours(name: str, frame: pl.DataFrame) -> float:
    return float(job(frame, f"calibrators={name}").metrics.filter(metric="nll")["value"][0])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    frames = {file.stem: pl.read_parquet(file) for file in parser.parse_args().files}
    frames = frames or {
        f"{classes:,} classes": simulated(classes, 20_000) for classes in (100, 1000)
    }
    aims, table = Aims(), []
    print(f"On {hardware()}")
    for name, frame in frames.items():
        sides = {one: partial(ours, one, frame) for one in OURS} | {"sms": partial(theirs, frame)}
        nll = {side: work() for side, work in sides.items()}
        # Not in turns, as their threads go on spinning into the next run.
        seconds = {side: medians({side: work}, 3)[side] for side, work in sides.items()}
        best = job(frame, "calibrators=best", "compare.calibrator=temperature")
        choice = json.loads(best.calibrators.filter(calibrator="best")["parameters"][0])["choice"]
        verdict = best.comparisons["verdict"][0]
        row = {"logits": name, "their NLL": nll["sms"], "their seconds": seconds["sms"]}
        for one in OURS:
            row[f"{one}: NLL"], row[f"{one}: time"] = (of[one] / of["sms"] for of in (nll, seconds))
            aims.at_most(f"{name}, {one}'s NLL over theirs", row[f"{one}: NLL"], MOST_NLL)
            aims.at_most(f"{name}, {one}'s time over theirs", row[f"{one}: time"], 1)
        aims.at_most(f"{name}, best is worse than temperature", verdict == "worse", 0)
        table.append(row | {"best": f"{choice}: {verdict}"})
    print(markdown(pl.DataFrame(table), 3))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
