"""`slices=predicted`: a key column that is worked out from the uncalibrated predictions."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import send
from calsweep.core.errors import InputError
from calsweep.core.lazy import torch
from calsweep.core.settings import Config
from calsweep.data.kinds import InputKind
from calsweep.io.read.source import Partition, RawBatch, Source
from calsweep.io.read.tensors import to_blocks

PREDICTED = "predicted"


def is_sliced_by(config: Config) -> bool:
    data = config.data
    has_other_use = PREDICTED in (*config.slice_bins, *data.by, *(data.id or ()), data.prediction)
    return any(PREDICTED in crossed for crossed in config.slices) and not has_other_use


def with_predicted(partitions: list[Partition], source: Source, kind: InputKind) -> list[Partition]:
    """Let partitions give the column, whether or not they are asked for their predictions too."""
    if not (kind.has_classes or kind.answer_name or kind.data.prediction):
        raise InputError(
            f"{source.name}: slices={PREDICTED} needs each row's answer, and there is only whether "
            "it was right. Name the column of the answers in `slices`."
        )
    if source.resident and source.resident.type == "cuda":  # other threads have other streams
        torch.cuda.current_stream(source.resident).record_event().synchronize()
    return [one._replace(read=functools.partial(_read, one, source, kind)) for one in partitions]


def _read(
    partition: Partition, source: Source, kind: InputKind, keys: Sequence[str], with_scores: bool
) -> Iterator[RawBatch]:
    if PREDICTED not in keys:
        yield from partition.read(keys, with_scores)
        return
    answers = [kind.data.prediction] if kind.data.prediction else []
    stored = list(dict.fromkeys([*(name for name in keys if name != PREDICTED), *answers]))
    # Batches of keys alone are longer than those with predictions, and must stay so.
    others = (_predicted(kind, one) for one in partition.read([], True))
    ahead: list[pa.Array] = []
    for batch in partition.read(stored, with_scores):
        if answers:
            column = batch.keys[answers[0]]
        elif source.is_absent(batch.start):
            column = _named(kind, pa.nulls(batch.rows, pa.int64()))
        elif with_scores:
            column = _predicted(kind, batch)
        else:
            while sum(map(len, ahead)) < batch.rows:
                ahead.append(next(others))
            joined = pa.concat_arrays(ahead)
            column, ahead = joined[: batch.rows], [joined[batch.rows :]]
        yield batch._replace(keys=batch.keys | {PREDICTED: column})


def _predicted(kind: InputKind, batch: RawBatch) -> pa.Array:
    """Give each row's answer, or null for a row with no valid prediction."""
    if (answers := kind.answers(batch.predictions)) is not None:
        return answers
    parts = []
    for _, values, lengths in to_blocks(batch.start, kind.as_numbers(batch.predictions)):
        classes = None if lengths is None else send(lengths, values.device)
        top = kind.top_class(kind.prepare(values, classes)).cpu().numpy()
        parts.append(pa.array(top, mask=top < 0))
    return _named(kind, pa.concat_arrays(parts))


def _named(kind: InputKind, classes: pa.Array) -> pa.Array:
    """Give classes' numbers as answers: by their names, if they have any."""
    if not (kind.has_classes and kind.class_names):
        return classes.cast(pa.large_string()) if kind.answer_name else classes
    names = pa.array(kind.class_names, pa.large_string())
    return names.take(pc.if_else(pc.less(classes, len(names)), classes, None))
