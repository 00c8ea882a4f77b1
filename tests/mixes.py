"""Seeded mixes of input kinds, ids, weights, slices, models, studies and rules.

A new kind, study or rule joins the tests in `properties/` by a line in one of the tables here.
"""

import itertools
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import log_softmax, logit, softmax

import calsweep
import reference

UNITS, CLASSES, LETTERS = 240, 3, np.array([*"ABC"])
MODELS = {"a": (2.0, 1.0), "b": (1.4, 2.5), "c": (1.7, 1.0)}  # the skill, and the overconfidence


def _top(logits):
    return softmax(logits, axis=1).max(axis=1)


def _odds(logits):
    """Of the first class."""
    return logit(softmax(logits, axis=1)[:, 0])


def _tokens(logits):
    return [
        [{"token": str(LETTERS[k]), "logprob": p} for k, p in enumerate(row)]
        for row in log_softmax(logits, axis=1)
    ]


# By name: the columns for some logits and labels, the first of which predicts, and the settings.
KINDS = {
    "logits": (lambda z, y: {"logits": z, "label": y}, []),
    "probs": (lambda z, y: {"probs": softmax(z, axis=1), "label": y}, []),
    "class columns": (
        lambda z, y: {f"z{k}": z[:, k] for k in range(CLASSES)} | {"label": y},
        ["data.logits=z*"],
    ),
    "confidence": (lambda z, y: {"confidence": _top(z), "correct": z.argmax(1) == y}, []),
    "logprob": (
        lambda z, y: {"lp": np.log(_top(z)), "correct": z.argmax(1) == y},
        ["data.logprob=lp"],
    ),
    "answers": (
        lambda z, y: {"confidence": _top(z), "answer": LETTERS[z.argmax(1)], "label": LETTERS[y]},
        ["data.prediction=answer"],
    ),
    "log-odds": (
        lambda z, y: {"logits": _odds(z), "label": y == 0},
        ["data.target=top"],
    ),
    "tokens": (
        lambda z, y: {"top": _tokens(z), "label": LETTERS[y]},
        ["data.top_logprobs=top", "data.classes=[A,B,C]"],
    ),
}
# By name: its settings, and rules on its own metrics.
STUDIES = {
    None: ([], ["metric:ece,max:0.16", "metric:brier,max:0.35", "metric:auroc,min:0.6"]),
    "tail": ([], ["metric:confident_error_rate,param:0.9,max:0.12"]),
    "abstention": ([], ["metric:penalised_score,param:0.5,min:0.5"]),
    "repeats": ([], ["metric:pass_hat_k,param:2,min:0.6"]),
    "severity": ([], ["metric:compliance,min:0.77"]),
    "robustness": (["data.condition=turn"], ["metric:robustness,min:0.7"]),
    "drift": ([], ["metric:ece,max:0.16"]),
    "conformal": ([], ["metric:ece,max:0.16"]),
    "verification": ([], ["metric:ece,max:0.16"]),
}
RULES = ["metric:accuracy,min:0.77", "metric:gap,max:0.1", "metric:accuracy,worse_by:0.05"]


class Mix:
    """Three models on the same questions, of which `b` is the worst."""

    def __init__(self, seed, has_ids=None):
        self.rng = rng = np.random.default_rng(seed)
        self.kind = [*KINDS][seed % len(KINDS)]
        self.study = [*STUDIES][seed % len(STUDIES)]
        self.ids = self._pick(["named", "found"] + [None] * (not has_ids))
        self.is_weighted, self.is_sliced, self.in_one_file = rng.random(3) < 0.5
        self.rule = self._pick([*RULES, *STUDIES[self.study][1] * 2])
        self.calibrators = self._pick(["none", "[none,temperature]"])
        self.unit, turn = np.divmod(np.arange(UNITS * 3), 3)
        self.labels = rng.integers(CLASSES, size=UNITS)[self.unit]
        self.weights = (rng.uniform(0.5, 2, UNITS) ** self.is_weighted)[self.unit]
        self.topics = np.array([*"xy"])[self.unit % 2]
        self.logits, self.frames, self._runs = {}, {}, itertools.count()
        for name, (skill, boast) in MODELS.items():
            signal = rng.normal(size=(len(turn), CLASSES)) + skill * np.eye(CLASSES)[self.labels]
            self.logits[name] = logits = boast * skill * signal / 1.5
            columns = KINDS[self.kind][0](logits, self.labels)
            columns |= {"turn": turn, "topic": self.topics, "w": self.weights}
            columns["severity"] = 0.5 * (logits.argmax(1) != self.labels)
            columns |= {"question_id" if self.ids else "place": self.unit}
            self.frames[name] = pl.DataFrame(columns)

    def __repr__(self):
        return f"{self.kind}, one file: {self.in_one_file}, {' '.join(self.settings)}"

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    @property
    def settings(self):
        return [
            *KINDS[self.kind][1],
            *STUDIES[self.study][0],
            *[f"studies={self.study}"] * bool(self.study),
            *["data.id=question_id"] * (self.ids == "named"),
            *["data.weight=w"] * bool(self.is_weighted),
            *["slices=topic"] * bool(self.is_sliced),
            *["data.by=model"] * bool(self.in_one_file),
            *["compare.baseline=a"] * ("worse_by" in self.rule),
            f"calibrators={self.calibrators}",
            f"gate.rules=[{{{self.rule}}}]",
            "bootstrap={resamples:400,buckets:128}",
        ]

    def run(self, *settings, **replaced):
        """With other frames for some models."""
        frames, folder = self.frames | replaced, Path(f"mix{next(self._runs)}")
        folder.mkdir()
        if self.in_one_file:
            named = (frame.with_columns(model=pl.lit(name)) for name, frame in frames.items())
            pl.concat(named, how="diagonal").write_parquet(path := folder / "all.parquet")
        else:
            for name, frame in frames.items():
                frame.write_parquet(folder / f"{name}.parquet")
            path = folder / "{model}.parquet"
        return calsweep.run(str(path), folder / "out", [*self.settings, *settings])

    def scores(self, model):
        logits, labels = self.logits[model], self.labels
        if self.kind == "log-odds":
            logits, labels = np.c_[np.zeros(len(labels)), _odds(logits)], (labels == 0).astype(int)
        return reference.scores(logits, labels)

    def expected(self, model, topic):
        """The reference's figures for a model as it is."""
        rows = (self.topics == topic) | (topic == "all")
        scores = {name: column[rows] for name, column in self.scores(model).items()}
        figures = reference.metrics(scores, weights=self.weights[rows])
        has_vectors = self.kind in ("logits", "probs", "class columns", "tokens")
        names = ["accuracy", "confidence", "gap", "ece", *["nll", "brier"] * has_vectors]
        return {name: figures[name] for name in names}
