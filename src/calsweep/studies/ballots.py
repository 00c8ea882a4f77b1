"""Each row's answer and how sure it is, with or without a label: one more pass over a source."""

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from torch import Tensor

from calsweep.config.schema import Config
from calsweep.errors import counted
from calsweep.fit.calibrators import Calibrators
from calsweep.fit.maps import Uncalibrated, calibrate
from calsweep.fit.temperature import fold_groups
from calsweep.monitor import Monitor
from calsweep.read.coded import encode, text_of
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.read.labels import spelled
from calsweep.read.predictions import Batch
from calsweep.read.screen import bad_row


def read_ballots(
    dataset: Dataset, fits: Calibrators | None, calibrator: str, config: Config, monitor: Monitor
) -> tuple[pl.DataFrame, list[str], int]:
    """The ballots in the source's order; the names of the answers that they number; and how many
    of those, from the first, can be right."""
    predictions, labelled, _ = dataset.to_evaluate
    parts = [(labelled, True), *([(dataset.unlabelled, False)] if dataset.unlabelled else [])]
    ballots = pl.concat(
        _scan(dataset, keys, fits, calibrator, monitor).with_columns(
            reference=pl.when(is_labelled).then("reference")
        )
        for keys, is_labelled in parts
    ).sort("row")
    if config.data.prediction:
        ballots, answers, classes = _with_stated_answers(
            ballots, dataset, config.data.prediction, config
        )
    else:
        named = list(map(text_of, config.data.classes or [])) or predictions.layout.class_names
        answers = named or list(map(str, range(max(2, predictions.classes))))
        classes = len(answers)

    disputed = ballots.filter(pl.col("reference").drop_nulls().n_unique().over("unit") > 1)
    if len(disputed):
        complaint = "this item has another reference label in another row. Check data.id."
        raise bad_row(predictions.source, config.data.label, disputed["row"][0], complaint)
    return ballots, answers, classes


def _scan(
    dataset: Dataset, keys: Keys, fits: Calibrators | None, calibrator: str, monitor: Monitor
) -> pl.DataFrame:
    predictions, groups = dataset.to_evaluate.predictions, fold_groups(keys, dataset)
    form, columns = predictions.form, np.empty((3, len(keys)))
    is_stated = form.layout.role == "confidence"
    parameters = fits.by_group(calibrator) if fits and calibrator != "none" else None

    def visit(batch: Batch) -> tuple[None, Tensor]:
        scores = form.stored_scores(batch.prepared, batch.labels)
        seen = Uncalibrated(form, batch.prepared, batch.lengths, scores.confidence[0])
        stated = form.probabilities(batch.prepared)
        answer = (torch.ones_like(batch.labels) if is_stated else stated.argmax(1)).long()[:, None]
        calibrated = stated
        if parameters is not None:
            found = calibrate(calibrator, parameters, groups[batch.at], seen)
            calibrated = found.logits.double().softmax(1)
        chances = (each.gather(1, answer) for each in (stated, calibrated))
        columns[:, batch.at] = [each[:, 0].cpu().numpy() for each in (answer, *chances)]
        return None, scores.invalid

    _, dropped = predictions.scan(keys, visit, monitor, "votes")
    if keys is dataset.unlabelled and dropped.any():
        monitor.warn(f"Dropped {counted(int(dropped.sum()), 'invalid row')} without a label.")
    frame = {
        "row": keys.row,
        "judge": keys.model,
        "unit": keys.unit,
        "weight": np.ones(len(keys)) if keys.weight is None else keys.weight,
        "reference": keys.label.astype(np.int64),
        "answer": columns[0].astype(np.int64),
        "stated": columns[1],
        "calibrated": columns[2],
    }
    return pl.DataFrame(frame).filter(~dropped)


def _with_stated_answers(
    ballots: pl.DataFrame, dataset: Dataset, prediction: str, config: Config
) -> tuple[pl.DataFrame, list[str], int]:
    """Beside a confidence, the answer and the reference are columns of the source. The classes are
    the references, so that a judge's stray words weigh on no other vote."""
    columns = dataset.to_evaluate.predictions.source.read([prediction, config.data.label])

    def words(name: str, other: str) -> pl.Series:
        column = columns[name].take(ballots["row"].to_numpy())
        is_mixed = pa.bool_() == column.type != columns[other].type  # true is then 1
        codes, values = encode(column.cast(pa.int8()) if is_mixed else column)
        return pl.Series(spelled(values).take(pa.array(codes)))

    answer = words(prediction, config.data.label)
    reference = words(config.data.label, prediction).set(ballots["reference"].is_null(), None)
    classes = reference.drop_nulls().unique().sort().to_list()
    counts = answer.alias("word").value_counts().sort("count", "word", descending=True)
    answers = list(dict.fromkeys([*classes, *counts["word"]]))
    numbered = (
        each.cast(pl.Enum(answers)).to_physical().cast(pl.Int64) for each in (answer, reference)
    )
    ballots = ballots.with_columns(answer=next(numbered), reference=next(numbered))
    return ballots, answers + [f"not {answers[0]}"] * (len(answers) == 1), max(2, len(classes))
