"""Finding a bad batch while it can still be refused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Indices, fetch, send
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config, Data
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.kinds import choose_kind
from calsweep.data.kinds.misread import FEWEST_ROWS, are_plainly_logits
from calsweep.data.passes import Passes
from calsweep.io.read import types
from calsweep.io.read.chunks import Chunk, as_arrow
from calsweep.io.read.columns import Groups, rows_by_code
from calsweep.io.read.memory import MemorySource
from calsweep.stats.plan import Plan
from calsweep.stream.sharded import ClassShards

_MOST_VALUES = 1 << 12  # that are looked at, beyond the fewest rows
_FEW_CLASSES = 256


def looks_bad(chunk: Chunk, data: Data) -> bool:
    """Look quickly for NaN and for labels out of range; not on a GPU, where it would wait."""
    values, labels = chunk.predictions, chunk.columns.get(data.label)
    if data.invalid == "drop" or values is None or values.device.type != "cpu":
        return False
    counts, classes = np.True_, chunk.classes
    numbers = None if data.classes else _on_host(labels)
    if numbers is not None:
        are_classes = chunk.role != "confidence" and numbers.ndim == 1
        if are_classes and not are_below(numbers, classes):
            counts = numbers != data.ignore_label
            if (counts & ~((numbers >= 0) & (numbers < classes))).any():
                return True
    if chunk.reduction:
        return bool((np.isnan(values.numpy()[:, 0]) & counts).any())
    # torch's threads would go on spinning beside the next kernel's. numpy is slow on halves.
    if (values if values.itemsize < 4 else values.numpy()).max() < math.inf:
        return False
    return bool((~(values.reshape(len(values), -1).amax(1) < math.inf).numpy() & counts).any())


def _on_host(labels: Tensor | pa.Array | None) -> np.ndarray | None:
    """View labels that are numbers, unless they are on a GPU."""
    if isinstance(labels, pa.Array):
        is_plain = pa.types.is_integer(labels.type) or pa.types.is_floating(labels.type)
        return np.asarray(labels) if is_plain and not labels.null_count else None
    if labels is None or labels.device.type != "cpu":
        return None
    return (labels.double() if labels.is_floating_point() else labels).numpy()


def are_below(numbers: np.ndarray, classes: int) -> bool:
    """Whether all are below `classes`, and none is negative."""
    if numbers.dtype == np.int64:  # seen as unsigned, one look at the greatest tells both
        return bool(numbers.view(np.uint64).max() < classes)
    return bool(0 <= numbers.min() <= numbers.max() < classes)


def check_predictions(plan: Plan) -> None:
    """Raise for the first bad row, unless such rows are dropped. The plan has checked the keys."""

    def check(batch: Batch) -> None:
        batch.valid_rows(batch.stated_scores().invalid)

    if not plan.drops_invalid:
        Passes(plan, plan.evaluated, Monitor()).fold([Role.EVALUATED, Role.FIT], check, "check")


class FirstRows(NamedTuple):
    """Refuses predictions that look like another kind. A loop's job may never see them."""

    way_out: str
    # By model: its rows so far, or None once there have been enough.
    seen: Mapping[tuple[str | None, ...], Tensor | None] = {}

    def has_seen_all(self, config: Config) -> bool:
        return not config.data.by and () in self.seen and self.seen[()] is None

    def checked(self, chunk: Chunk, config: Config, shards: ClassShards | None) -> FirstRows:
        """Look at each model's first rows. Once there have been enough, a GPU is not waited for."""
        values, by = chunk.predictions, config.data.by
        if values is None or self.has_seen_all(config):
            return self
        if config.data.members is True and values.ndim > 1:  # the first stands for them all
            values = values[:, 0, 0] if values.shape[2:] == (1,) else values[:, 0]
            chunk = dataclasses.replace(chunk, columns=chunk.columns | {str(chunk.role): values})
        if config.data.multilabel or config.origins.has_typed_role(chunk.role):
            return self._replace(seen={(): None})
        seen, most = dict(self.seen), _MOST_VALUES // chunk.classes + FEWEST_ROWS
        if shards:
            most = FEWEST_ROWS  # alike on all ranks
        for model, places in _rows_by_model(chunk, by).items():
            if (earlier := seen.get(model, values)) is None:
                continue
            if chunk.role == "logits" and values.ndim == 2 and not shards:
                some = values[places[0] : places[0] + 1][0, :_FEW_CLASSES]
                if are_plainly_logits(fetch(some).double().numpy()):
                    seen[model] = None
                    continue
            rows = values[send(places[:most], values.device)]
            rows = fetch(shards.outline(rows) if shards else rows)
            if model in seen and earlier.shape[1:] == rows.shape[1:]:
                rows = torch.cat([earlier, rows])
            if found := choose_kind(MemorySource(chunk.layout(), []), config).misreading(rows):
                raise InputError(
                    f"`{chunk.role}` {found.sign}. {found.way_out}. If it is read rightly, "
                    f"{self.way_out.format(role=chunk.role)}."
                )
            seen[model] = None if len(rows) >= FEWEST_ROWS else rows
        return self._replace(seen=seen)


def _rows_by_model(chunk: Chunk, by: Sequence[str]) -> dict[tuple[str | None, ...], Indices]:
    """Find each model's rows, by those of its columns that can be read with no wait."""
    columns = []
    for column in (chunk.columns[name] for name in by if name in chunk.columns):
        if isinstance(column, pa.Array) or column.device.type == "cpu":
            array = as_arrow(column)
            columns += [] if array.type.num_fields else [types.cast(array, types.plain(array.type))]
    if not columns:
        return {(): np.arange(min(chunk.rows, _MOST_VALUES))}
    models = Groups(columns)
    return dict(zip(models.names(), rows_by_code(models.codes, models.size), strict=True))
