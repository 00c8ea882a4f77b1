"""What is kept of a batch of logits, in their place. It is made on their device, with no wait."""

from __future__ import annotations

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
from calsweep.data.kinds import choose_kind
from calsweep.data.kinds.labels import as_numbers
from calsweep.data.kinds.reduced import KEEP_THE_LOGITS, ScoredLogits
from calsweep.engine.planner import keep_of
from calsweep.io.read.chunks import Chunk
from calsweep.io.read.memory import MemorySource
from calsweep.io.read.source import Form, Reduction
from calsweep.io.read.types import is_numeric
from calsweep.kernels.interface import SKETCH_WIDTH
from calsweep.stats.metrics import needs_of_metric
from calsweep.studies import needs_by_study

Reducer = Callable[[Chunk], Chunk]


def reducer_for(first: Chunk, config: Config, sketch: bool) -> Reducer:
    """Choose what a loop keeps, by its first batch. Logits are kept where they take less room."""
    label, classes = config.data.label, first.classes
    by_study = {offer for needs in needs_by_study(config).values() for offer in needs.offers}
    needs_all = EVERY_CLASS in by_study or config.data.absent == "mask" or config.data.multilabel
    if first.role != "logits" or label not in first.columns or needs_all:
        return _kept
    if config.fits_any():
        is_sketched = sketch and classes > SKETCH_WIDTH
        return functools.partial(sketched, label=label) if is_sketched else _kept
    betas = np.array([[1.0, *(1 / fixed for fixed in config.temperatures if fixed != 1)]])
    by_metric = {offer for name in config.metrics for offer in needs_of_metric(name)}
    needs_classes = (by_study | by_metric) & {EVERY_CLASS, STORED_PREDICTIONS}
    are_numbers = is_numeric(first.type_of(label)) and not config.data.classes
    if needs_classes or not are_numbers or classes <= 2 * ScoredLogits.width(betas.size):
        return _kept
    kind = choose_kind(MemorySource(first.layout(), []), config)
    has_levels = keep_of(config) > Keep.SUMS or bool(config.studies)
    betas_on = functools.cache(functools.partial(send, betas))

    def score(logits: Tensor, labels: Tensor) -> Tensor:
        labels = labels.clamp(0, logits.shape[1] - 1)  # the job checks them as they were given
        return ScoredLogits.rows(kind, logits, labels, betas_on(logits.device), has_levels)

    return lambda chunk: _reduced(chunk, "scores", label, score)


def sketched(chunk: Chunk, label: str) -> Chunk:
    def sketch(logits: Tensor, labels: Tensor) -> Tensor:
        return kernels.for_device(logits.device).sketch(logits, labels)

    return _reduced(chunk, "sketches", label, sketch)


def _kept(chunk: Chunk) -> Chunk:
    return chunk


def _reduced(
    chunk: Chunk, form: Form, label: str, reduce: Callable[[Tensor, Tensor], Tensor]
) -> Chunk:
    logits, labels, classes = chunk.predictions, chunk.columns.get(label), chunk.classes
    if chunk.role != "logits" or logits is None or logits.ndim < 2 or classes < 2 or labels is None:
        raise InputError(
            f"To keep {form}, each batch needs its labels, and logits of two classes or more as a "
            "tensor or a numpy array."
        )
    limits.enforce(classes, limits.CLASSES, "logits: classes", "Check class_dim.")
    why = logits.device.type == "cuda" and devices.obstacle(logits.device)
    if why:
        warnings.warn(f"Logits are copied to the CPU: {why}.", ResultWarning, stacklevel=2)
        logits = logits.cpu()
    if logits.device.type == "cuda":
        from calsweep.kernels.check import require_sound

        require_sound(logits.device, logits.dtype, classes, form == "sketches")
    columns = chunk.columns | {"logits": reduce(logits, _as_codes(labels, label, logits.device))}
    reduction = Reduction(form, "logits", classes, label)
    return Chunk(columns, chunk.shapes, chunk.role, chunk.has_sequences, reduction)


def _as_codes(labels: Tensor | pa.Array, name: str, device: torch.device) -> Tensor:
    """Send labels as int32. A missing one is 0, as it is to the studies that take such rows."""
    if isinstance(labels, pa.Array):
        if not (is_numeric(labels.type) or labels.type == pa.null()):
            raise InputError(
                f"{name} is {labels.type}. Give labels as the classes' numbers. {KEEP_THE_LOGITS}"
            )
        labels = torch.tensor(as_numbers(labels), device="cpu")
    return send(labels.nan_to_num(0) if labels.is_floating_point() else labels, device).int()
