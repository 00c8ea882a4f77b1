"""Each row's answer and how sure it is, with or without a label."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.calibrate.curves import Parameters
from calsweep.calibrate.maps import Uncalibrated, calibrate
from calsweep.core.arrays import Codes
from calsweep.core.lazy import torch
from calsweep.data.batch import Batch
from calsweep.io.read.columns import encode, spelled
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import Rows


def answers_of(
    batch: Batch, calibrator: str, fits: Sequence[Parameters | None] | None, groups: Codes
) -> dict[str, Any]:
    """Each row's answer, and its chance as it is stated and as it is calibrated."""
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
    """The ballots, with their index as `row`; the names of the answers that they number; and how
    many of those, from the first, can be right."""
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
        ballots, answers, classes = _with_stated_answers(ballots, *sides)
    else:
        answers = plan.kind.class_names or list(map(str, range(rows.notes["classes"].max())))
        classes = len(answers)

    disputed = ballots.filter(pl.col("reference").drop_nulls().n_unique().over("unit") > 1)
    if len(disputed):
        complaint = "this item has another reference label in another row. Check data.id."
        raise plan.source.bad_row(data.label, every.keys.row[disputed["row"][0]], complaint)
    return ballots, answers, classes


def _with_stated_answers(
    ballots: pl.DataFrame, said: pa.Array, true: pa.Array
) -> tuple[pl.DataFrame, list[str], int]:
    """Beside a confidence, the answer and the reference are columns of the source. The classes are
    the references, so that a judge's stray words weigh on no other vote."""

    def words(column: pa.Array, other: pa.Array) -> pl.Series:
        is_mixed = pa.bool_() == column.type != other.type  # true is then 1
        codes, values = encode(column.cast(pa.int8()) if is_mixed else column)
        return pl.Series(spelled(values).take(pa.array(codes)))

    answer = words(said, true)
    reference = words(true, said).set(ballots["reference"].is_null(), None)
    classes = reference.drop_nulls().unique().sort().to_list()
    counts = answer.alias("word").value_counts().sort("count", "word", descending=True)
    answers = list(dict.fromkeys([*classes, *counts["word"]]))
    numbered = (
        side.cast(pl.Enum(answers)).to_physical().cast(pl.Int64) for side in (answer, reference)
    )
    ballots = ballots.with_columns(answer=next(numbered), reference=next(numbered))
    return ballots, answers + [f"not {answers[0]}"] * (len(answers) == 1), max(2, len(classes))
