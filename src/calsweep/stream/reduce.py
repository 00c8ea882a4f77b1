"""What is kept of a batch of logits, in their place. It is made on their device, with no wait."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from calsweep import kernels
from calsweep.core import limits
from calsweep.core.arrays import send
from calsweep.core.errors import InputError, ResultWarning
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import EVERY_CLASS, STORED_PREDICTIONS, Keep
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.keys.predicted import is_sliced_by
from calsweep.data.kinds import choose_kind
from calsweep.data.kinds.labels import as_numbers
from calsweep.data.kinds.reduced import KEEP_THE_LOGITS, ScoredLogits
from calsweep.data.members.mean import INFORMATION, kind_of_a_member, mean_of
from calsweep.engine.planner import keep_of
from calsweep.io.read.chunks import Chunk
from calsweep.io.read.memory import MemorySource
from calsweep.io.read.source import Form, Reduction
from calsweep.io.read.types import is_numeric
from calsweep.kernels.interface import SKETCH_WIDTH
from calsweep.kernels.rows import working_dtype
from calsweep.stats.metrics import needs_of_metric
from calsweep.stream.sharded import ClassShards
from calsweep.studies import needs_by_study

# It is given logits, and if those are only this rank's classes, their shards.
Reducer = Callable[[Chunk, ClassShards | None], Chunk]
_OfRows = Callable[[Tensor, Tensor], Tensor]  # from logits [n, K] and labels [n], a few columns

# Reducing may take 14 times the logits' size, and then goes block by block.
_MOST_BLOCKS, _FEWEST_VALUES = 64, 1 << 18


def form_for(config: Config, sketch: bool) -> Form | None:
    """Choose what wide logits may be reduced to under these settings, if anything."""
    by_study = {offer for needs in needs_by_study(config).values() for offer in needs.offers}
    data = config.data
    if EVERY_CLASS in by_study or config.row_metrics or data.absent == "mask":
        return None
    if data.multilabel or data.members or data.ood:
        return None
    if config.fits_any():
        return "sketches" if sketch else None
    by_metric = {offer for name in config.metrics for offer in needs_of_metric(config, name)}
    needs_classes = (by_study | by_metric) & {EVERY_CLASS, STORED_PREDICTIONS}
    return None if needs_classes or data.classes or is_sliced_by(config) else "scores"


def may_shard(config: Config, sketch: bool) -> bool:
    """Whether ranks may reduce their own classes. A clip needs all before any is scaled."""
    return form_for(config, sketch) is not None and not (config.data.clip and config.temperatures)


def reducer_for(first: Chunk, config: Config, sketch: bool, shards: ClassShards | None) -> Reducer:
    """Choose what a loop keeps, by its first batch. Logits are kept where they take less room."""
    if config.data.members is True:
        return functools.partial(_averaged, config=config)
    label, form = config.data.label, form_for(config, sketch)
    classes = shards.classes if shards else first.classes
    if first.role != "logits" or label not in first.columns or form is None:
        return _kept
    if form == "sketches":
        return functools.partial(sketched, label=label) if classes > SKETCH_WIDTH else _kept
    betas = np.array([[1.0, *(1 / fixed for fixed in config.temperatures if fixed != 1)]])
    is_smaller = classes > 2 * ScoredLogits.width(betas.size) and is_numeric(first.type_of(label))
    if not (is_smaller or shards):
        return _kept
    kind = choose_kind(MemorySource(first.layout(), []), config)
    has_levels = keep_of(config) > Keep.SUMS or bool(config.studies)
    betas_on = functools.cache(functools.partial(send, betas))

    def score(logits: Tensor, labels: Tensor) -> Tensor:
        return ScoredLogits.rows(kind, logits, labels, betas_on(logits.device), has_levels)

    def scored(chunk: Chunk, shards: ClassShards | None) -> Chunk:
        logits, labels = _logits_and_labels(chunk, "scores", label, shards)
        classes = shards.classes if shards else chunk.classes
        labels = labels.clamp(0, classes - 1)  # the job checks them as they were given
        if shards:
            by_beta = [_merged_sketches(logits, labels, shards, beta) for beta in betas[0].tolist()]
            rows = ScoredLogits.rows_of_sketches(by_beta, labels)
        else:
            rows = _by_blocks(score, logits, labels, kind.is_fused and not has_levels)
        return _with_rows(chunk, rows, Reduction("scores", "logits", classes, label))

    return scored


def sketched(chunk: Chunk, shards: ClassShards | None, label: str) -> Chunk:
    logits, labels = _logits_and_labels(chunk, "sketches", label, shards)
    if shards:
        rows = _merged_sketches(logits, labels, shards)
    else:
        rows = _by_blocks(kernels.for_device(logits.device).sketch, logits, labels, is_fused=True)
    classes = shards.classes if shards else chunk.classes
    return _with_rows(chunk, rows, Reduction("sketches", "logits", classes, label))


def _averaged(chunk: Chunk, _: ClassShards | None, config: Config) -> Chunk:
    members, role = chunk.predictions, str(chunk.role)
    if members is None or members.ndim < 2 or role == "confidence":
        raise InputError(
            "data.members=true needs logits or probs as a tensor or a numpy array: [rows, members, "
            "classes], or [rows, members] for binary scores."
        )
    members = members[..., 0] if members.shape[2:] == (1,) else members
    source = MemorySource(chunk.layout(), [])
    kind = kind_of_a_member(source, role, [role], config.data, members.ndim == 3)
    mean, information = mean_of(members, kind)
    columns = chunk.columns | {role: mean, INFORMATION: information}
    return dataclasses.replace(chunk, columns=columns, members=members.shape[1])


def _kept(chunk: Chunk, shards: ClassShards | None) -> Chunk:
    if shards:
        raise InputError("Logits that are sharded by class need their labels, in every batch.")
    return chunk


def _merged_sketches(
    logits: Tensor, labels: Tensor, shards: ClassShards, beta: float = 1
) -> Tensor:
    """Sketch all ranks' logits, times β."""
    ours = _by_blocks(functools.partial(shards.of_this_rank, beta=beta), logits, labels, beta == 1)
    return shards.merged(ours, labels, beta)


def _by_blocks(reduce: _OfRows, logits: Tensor, labels: Tensor, is_fused: bool) -> Tensor:
    """Reduce logits that may be `Unflattened`. A fused reduction copies none that it can read."""
    rows, classes = logits.shape
    is_read_in_place = logits.device.type == "cuda" or logits.dtype == working_dtype(logits.dtype)
    if (
        is_fused
        and is_read_in_place
        and isinstance(logits, torch.Tensor)
        and logits.is_contiguous()
    ):
        return reduce(logits, labels)
    step = max(-(-rows // _MOST_BLOCKS), _FEWEST_VALUES // classes)
    first = reduce(logits[:step], labels[:step])
    if step >= rows:
        return first
    reduced = first.new_empty((rows, first.shape[1]))
    reduced[:step] = first
    for start in range(step, rows, step):
        block = slice(start, start + step)
        reduced[block] = reduce(logits[block], labels[block])
    return reduced


def _with_rows(chunk: Chunk, rows: Tensor, reduction: Reduction) -> Chunk:
    columns = chunk.columns | {reduction.column: rows}
    return Chunk(columns, chunk.shapes, chunk.role, chunk.has_sequences, reduction)


def _logits_and_labels(
    chunk: Chunk, form: Form, label: str, shards: ClassShards | None
) -> tuple[Tensor, Tensor]:
    """Check that a chunk can be reduced, and bring both to a device whose kernels are sound."""
    logits, labels, classes = chunk.predictions, chunk.columns.get(label), chunk.classes
    if chunk.role != "logits" or logits is None or logits.ndim < 2 or classes < 2 or labels is None:
        raise InputError(
            f"To keep {form}, each batch needs its labels, and logits of two classes or more as a "
            "tensor or a numpy array."
        )
    every = shards.classes if shards else classes
    limits.enforce(every, limits.CLASSES, "logits: classes", "Check class_dim.")
    why = logits.device.type == "cuda" and devices.obstacle(logits.device)
    if why:
        warnings.warn(f"Logits are copied to the CPU: {why}.", ResultWarning, stacklevel=2)
        logits = logits[:].cpu()
    if logits.device.type == "cuda":
        from calsweep.kernels.check import require_sound

        require_sound(logits.device, logits.dtype, classes, form == "sketches" or bool(shards))
    return logits, _as_codes(labels, label, logits.device)


def _as_codes(labels: Tensor | pa.Array, name: str, device: torch.device) -> Tensor:
    """Send labels as int32. A missing one is 0, as it is to the studies that take such rows."""
    if isinstance(labels, pa.Array):
        if not (is_numeric(labels.type) or labels.type == pa.null()):
            raise InputError(
                f"{name} is {labels.type}. Give labels as the classes' numbers. {KEEP_THE_LOGITS}"
            )
        labels = torch.tensor(as_numbers(labels), device="cpu")
    labels = labels.nan_to_num(0) if labels.is_floating_point() else labels
    # A copy, as an upload from the caller's pinned buffer would go on after this has returned.
    return send(labels.to(torch.int32, copy=True), device)
