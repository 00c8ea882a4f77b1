"""A panel's answer to each item, by naive Bayes: judges err independently, and evenly over classes.

They seldom do, so the sum of their log-odds is then scaled down as far as the references demand.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.calibrate.curves import Parameters
from calsweep.calibrate.maps import Uncalibrated, calibrate
from calsweep.core.arrays import Codes, Floats
from calsweep.core.lazy import cpu, scipy, torch
from calsweep.data.batch import Batch
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.confidence import Confidence
from calsweep.io.read.columns import encode, spelled
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import Rows

_SUREST = 1 - 1e-6  # so that judges who are certain can still be outvoted
_TIE = 1e-9
_FOLDS, _FEWEST_ITEMS, _LEAST_BETA = 5, 20, 1e-3


def answers_of(
    batch: Batch, calibrator: str, fits: Sequence[Parameters | None] | None, groups: Codes
) -> dict[str, Any]:
    """Work out each row's answer, and its chance as it is stated and as it is calibrated."""
    kind, prepared = batch.kind, batch.prepared
    calibrated = stated = kind.probabilities(prepared)
    answer = (stated.argmax(1) if kind.has_classes else torch.ones_like(batch.labels)).long()
    if fits is not None:
        seen = Uncalibrated(kind, prepared, batch.lengths, batch.stated_scores().confidence[0])
        calibrated = calibrate(calibrator, fits, groups, seen).logits.double().softmax(1)
    return {
        "answer": answer,
        "stated": stated.gather(1, answer[:, None])[:, 0].double(),
        "calibrated": calibrated.gather(1, answer[:, None])[:, 0].double(),
        "classes": np.full(len(groups), stated.shape[1], np.int32),
    }


def read_ballots(every: Rows, plan: Plan) -> tuple[pl.DataFrame, list[str], int]:
    """Read the ballots, with their index as `row`. Also return the names of the answers that they
    number, and how many of those, from the first, can be right."""
    rows, data = every[every.is_valid], plan.kind.data
    columns = {
        "row": rows.index,
        "judge": rows.keys.model,
        "unit": rows.keys.unit,
        "weight": rows.weights,
        "is_cast": rows.keys.answered,  # an abstention still keeps its item among those due
    }
    reference = pl.when(pl.lit(rows.is_scored)).then(pl.lit(rows.keys.label.astype(np.int64)))
    ballots = pl.DataFrame(columns | rows.notes).with_columns(reference=reference)
    if data.prediction:
        sides = rows.column(data.prediction), rows.column(data.label)
        ballots, answers, classes = _with_stated_answers(ballots, *sides, plan.kind)
    else:
        answers = plan.kind.class_names or list(map(str, range(rows.notes["classes"].max())))
        classes = len(answers)

    disputed = ballots.filter(pl.col("reference").drop_nulls().n_unique().over("unit") > 1)
    if len(disputed):
        complaint = "this item has another reference label in another row. Check data.id."
        raise plan.source.bad_row(data.label, every.keys.row[disputed["row"][0]], complaint)
    return ballots, answers, classes


def _with_stated_answers(
    ballots: pl.DataFrame, said: pa.Array, true: pa.Array, kind: InputKind
) -> tuple[pl.DataFrame, list[str], int]:
    """Number the answers and references, which are columns beside a confidence. The classes are
    the references, so that a judge's stray words weigh on no other vote."""

    assert isinstance(kind, Confidence)

    def words(column: pa.Array, other: pa.Array) -> pl.DataFrame:
        is_mixed = pa.bool_() == column.type != other.type  # true is then 1
        codes, values = encode(column.cast(pa.int8()) if is_mixed else column)
        spellings = spelled(values)
        return pl.DataFrame({"word": spellings, "key": kind.canonical(spellings)})[codes]

    # What counts as the same answer gets one spelling, which is a reference's if any has it.
    both = pl.concat([words(true, said), words(said, true)])
    alike = both.select(pl.first("word").over("key")).to_series()
    answer, reference = alike[len(true) :], alike[: len(true)]
    reference = reference.set(ballots["reference"].is_null(), None)
    classes = reference.drop_nulls().unique().sort().to_list()
    counts = answer.alias("word").value_counts().sort("count", "word", descending=True)
    answers = list(dict.fromkeys([*classes, *counts["word"]]))
    ballots = ballots.with_columns(answer=answer, reference=reference)
    numbers = pl.col("answer", "reference").cast(pl.Enum(answers)).to_physical().cast(pl.Int64)
    if len(answers) == 1:
        answers = [*answers, f"not {answers[0]}"]
    return ballots.with_columns(numbers), answers, max(2, len(classes))


def with_measured_accuracy(
    ballots: pl.DataFrame, judges: list[int], classes: int, seed: int
) -> pl.DataFrame:
    """Give these judges' votes the chance that they are right, from the items of the other folds.

    A prior of one vote for each class makes a judge with no record count for nothing.
    """
    fold = pl.lit(cpu.hash_into(ballots["unit"].to_numpy(writable=True), seed, _FOLDS))
    is_checked = pl.col("reference").is_not_null() & pl.col("is_cast")
    weight = is_checked * pl.col("weight") / pl.col("weight").mean().over("judge")
    sums = ballots.with_columns(
        fold=pl.when(pl.col("reference").is_not_null()).then(fold),
        checked=weight,
        right=weight * pl.col("answer").eq_missing(pl.col("reference")),
    )
    right, checked = (
        pl.sum(name).over("judge") - pl.sum(name).over("judge", "fold")
        for name in ("right", "checked")
    )
    accuracy = pl.when(pl.col("judge").is_in(judges)).then((right + 1) / (checked + classes))
    measured = sums.with_columns(
        accuracy.otherwise(name).alias(name) for name in ("stated", "calibrated")
    )
    return measured.select(ballots.columns)


def vote(
    ballots: pl.DataFrame, may_vote: pl.Expr, chance: str, classes: int, fold_seed: int | None
) -> pl.DataFrame:
    """Decide each item, in a row each. Given a seed for its folds, the confidence is calibrated."""
    sure = pl.col(chance).clip(1 - _SUREST, _SUREST)
    odds = (sure / (1 - sure) * (classes - 1)).log() / pl.len().over("unit", "judge")
    votes = ballots.filter(may_vote).with_columns(score=odds)
    if classes == 2:  # a vote against one answer is a vote for the other
        side = pl.when((pl.col("score") < 0) & (pl.col("answer") < 2))
        votes = votes.with_columns(
            answer=side.then(1 - pl.col("answer")).otherwise("answer"),
            score=side.then(-pl.col("score")).otherwise("score"),
        )
    items = ballots.group_by("unit", maintain_order=True).agg(
        pl.first("row"), pl.col("reference").drop_nulls().first(), pl.mean("weight")
    )
    # A class that no judge named has the score 0.
    unnamed = classes - (pl.col("answer") < classes).sum().over("unit").cast(pl.Int64)
    totals = votes.group_by("unit", "answer", maintain_order=True).agg(pl.sum("score"))
    scores = totals.join(items, "unit", maintain_order="left").with_columns(unnamed=unnamed)
    scores = scores.sort("unit", maintain_order=True)
    betas = 1.0 if fold_seed is None else _cross_fitted_betas(scores, fold_seed)
    verdicts = _verdicts(scores.with_columns(beta=betas))
    voters = votes.group_by("unit").agg(votes=pl.n_unique("judge"))
    decided = items.join(verdicts, "unit", "left", maintain_order="left")
    counted = decided.join(voters, "unit", "left", maintain_order="left")
    return counted.with_columns(pl.col("votes").fill_null(0))


def _verdicts(scores: pl.DataFrame) -> pl.DataFrame:
    score, beta, unnamed = pl.col("score"), pl.first("beta"), pl.first("unnamed")
    behind = score - score.max()
    is_tied = ((behind > -_TIE).sum() > 1) | ((unnamed > 0) & (score.max().abs() < _TIE))
    named, of_unnamed = (beta * behind).exp(), (-beta * score.max()).exp()
    total = named.sum() + unnamed * of_unnamed
    is_reference = pl.col("answer") == pl.col("reference")
    of_reference = named.filter(is_reference).first().fill_null(of_unnamed)
    squares = (named**2).sum() + unnamed * of_unnamed**2
    return scores.group_by("unit", maintain_order=True).agg(
        answer=pl.when(~is_tied).then(pl.col("answer").get(score.arg_max())),
        confidence=1 / total,
        brier=squares / total**2 - 2 * of_reference / total + 1,
    )


def _cross_fitted_betas(scores: pl.DataFrame, seed: int) -> Floats:
    """Fit the β of each row. An item with a reference gets a fit that has not seen it."""
    folds = cpu.hash_into(scores["unit"].to_numpy(writable=True), seed, _FOLDS)
    is_labelled = scores["reference"].is_not_null().to_numpy()
    left_out = [*range(_FOLDS), None]
    betas = np.array([_fit_beta(scores.filter(is_labelled & (folds != fold))) for fold in left_out])
    return betas[np.where(is_labelled, folds, _FOLDS)]


def _fit_beta(scores: pl.DataFrame) -> float:
    """Find the β up to 1 with the least NLL of the references. Rows are sorted by their item."""
    item = scores["unit"].rle_id().to_numpy().astype(np.intp)
    starts = np.flatnonzero(np.diff(item, prepend=-1))
    if len(starts) < _FEWEST_ITEMS:
        return 1
    score, unnamed, weight = (scores[name].to_numpy() for name in ("score", "unnamed", "weight"))
    is_reference = (scores["answer"] == scores["reference"]).to_numpy()
    of_reference = np.add.reduceat(score * is_reference, starts)
    peak = np.maximum.reduceat(score, starts).clip(0)

    def slope(beta: float) -> float:
        odds = np.exp(beta * (score - peak[item]))
        total = np.add.reduceat(odds, starts) + unnamed[starts] * np.exp(-beta * peak)
        expected = np.add.reduceat(odds * score, starts) / total
        return float(weight[starts] @ (expected - of_reference))

    if slope(1) <= 0:
        return 1
    if slope(_LEAST_BETA) >= 0:
        return _LEAST_BETA
    return float(scipy.optimize.brentq(slope, _LEAST_BETA, 1))
