"""All that an Accumulator holds. Each step makes a new one, so no step is ever half done."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from calsweep.core import machine
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Keep
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.keys.find_id import with_found_id
from calsweep.data.kinds.multilabel import by_class
from calsweep.engine import budget
from calsweep.engine.inputs import Inputs, by_example
from calsweep.engine.pipeline import summarise_so_far
from calsweep.engine.planner import keep_of, make_plan
from calsweep.io.read.chunks import Chunk, in_type, join
from calsweep.io.read.memory import MemorySource, Offset
from calsweep.io.read.types import may_change
from calsweep.stream.pending import BYTES_A_BATCH, Pending
from calsweep.stream.reduce import Reducer
from calsweep.stream.screen import FirstRows, are_below, check_predictions, looks_bad
from calsweep.stream.state import State

PART_BYTES = 8 << 20
# Each part copies the summary, so for a larger one than this, parts are larger in proportion.
_SMALL_SUMMARY = 4 << 20


class Held(NamedTuple):
    state: State
    pending: Pending  # the batches after those
    first_rows: FirstRows = FirstRows("add the setting data.{role}={role}")
    reducer: Reducer | None = None
    takes_parts: bool | None = None  # None until a batch has passed the whole check
    larger_parts: int = 1
    # The shapes and types of the last logits and labels, if more like them need no other check.
    usual: object = None

    @classmethod
    def of(cls, state: State) -> Held:
        return cls(state, Pending(state.layout))

    def settled(self) -> State:
        """Give the state, with the pending batches in it."""
        if not self.pending.chunks:
            return self.state
        chunks = *self.state.chunks, join(self.pending.chunks)
        return replace(self.state, layout=self.pending.layout, chunks=chunks)

    def plus(self, given: Chunk, config: Config, is_ours: bool = False) -> Held:
        """Check a chunk and add it. What is kept of it is copied, unless it `is_ours` already."""
        layout, chunk = self.pending.layout_with(given), given.flattened()
        held = self._replace(usual=None) if self.usual else self
        widened = self._widened(layout) if layout is not self.pending.layout else []
        if layout is not self.pending.layout or not self.pending.has_own_types:
            self._require_types(chunk, layout, widened)
        if self.takes_parts is None or widened:
            held = held._replace(takes_parts=self._check(chunk, layout, config))
            if self.takes_parts and not held.takes_parts and self.state.partial:
                raise InputError(
                    f"With {listing(widened)} in this batch's type, all rows must be kept, and the "
                    "earlier ones have been summed. Give it that type from the first batch on."
                )
        is_full = self.pending.is_full_with(chunk, PART_BYTES * self.larger_parts)
        summarises = is_full and held._is_time_to_summarise(chunk, config)
        if not summarises and looks_bad(chunk, config.data):  # a summary checks every row too
            self._check(chunk, layout, config)
        if not (is_ours or summarises):
            chunk = chunk.copied(with_predictions=chunk is given and not chunk.reduction)
        if not is_full:
            return held._replace(pending=self.pending.plus(chunk, layout))
        if chunk.nbytes > PART_BYTES:  # joining it to the others would copy it again
            chunks = *self.settled().chunks, chunk
        else:
            chunks = *self.state.chunks, join([*self.pending.chunks, chunk])
        state = replace(self.state, layout=layout, chunks=chunks)
        held = held._replace(state=state, pending=Pending(layout))
        return held.summarised(config) if summarises else held

    def expecting_more_like(self, chunk: Chunk, config: Config) -> Held:
        """Let `plus_usual` take plain tensors like those of this chunk, which was the last."""
        is_changed = chunk.reduction or config.data.members
        if len(chunk.columns) != 2 or is_changed or not self.first_rows.has_seen_all(config):
            return self
        logits, labels = chunk.columns.values()
        return self._replace(usual=(logits.shape, logits.dtype, labels.shape, labels.dtype))

    def plus_usual(self, logits: Any, labels: Any) -> Held | None:
        """Add a sound batch on the CPU that is like the last, or give None for any other.

        With few classes, `plus` and the steps before it would take most of a small batch's time.
        """
        pending = self.pending
        if not (type(logits) is type(labels) is torch.Tensor and pending.chunks):
            return None
        try:
            if (logits.shape, logits.dtype, labels.shape, labels.dtype) != self.usual:
                return None
            values = (logits.detach() if logits.requires_grad else logits).numpy()
            numbers = labels.numpy()
        except (TypeError, RuntimeError):  # whatever numpy cannot view
            return None
        size = pending.size + values.nbytes + numbers.nbytes + BYTES_A_BATCH
        if size > PART_BYTES or not (
            values.max() < math.inf and are_below(numbers, values.shape[1])
        ):
            return None
        last = pending.chunks[-1]
        copies = torch.from_numpy(values.copy()), torch.from_numpy(numbers.copy())
        chunk = Chunk(dict(zip(last.columns, copies, strict=True)), last.shapes, last.role, False)
        return Held(
            self.state,
            Pending(pending.layout, (*pending.chunks, chunk), size, *pending[3:]),
            *self[2:],
        )

    def summarised(self, config: Config, later: State | None = None) -> Held:
        """Add all chunks to the summary, and then the summary of a `later` state."""
        state = self.settled()
        layout = join([one.layout for one in (state, later) if one and one.layout])
        end, partials = state.end, [state.partial]
        if later and later.partial:
            partials.append(later.partial._replace(rows_before=end.rows))
            end = end.plus(later.start)
        earlier = tuple(partial.in_types(layout) for partial in partials if partial)
        source = MemorySource(layout, state.chunks, state.start, end.rows, is_part=True)
        inputs = Inputs(
            by_class(by_example(source, config), config),
            None,
            earlier=earlier,
            more_may_follow=True,
        )
        partial = summarise_so_far(inputs, config)
        every = (sums for part in partial.summary.slicings.values() for sums in part.sums.values())
        larger = 1 + sum(sums.nbytes for sums in every) // _SMALL_SUMMARY
        state = State(layout, partial, end)
        return self._replace(state=state, pending=Pending(layout), larger_parts=larger)

    def _check(self, chunk: Chunk, layout: Chunk, config: Config) -> bool:
        """Check all that a job would of this batch alone, and say whether that job takes parts.

        It waits for the device.
        """
        start = functools.reduce(Offset.after, self.pending.chunks, self.state.end)
        stored = MemorySource(layout, [chunk], start, is_part=True)
        source = by_class(by_example(stored, config), config)
        config = with_found_id(config, [source])
        with devices.torch_as_it_starts():
            plan = make_plan(Inputs(source, None, more_may_follow=True), config, Monitor())
            check_predictions(plan)
        return not plan.keeps.whole_source

    def _widened(self, layout: Chunk) -> list[str]:
        """List the columns beside the predictions to which a new layout gives other types."""
        before = self.pending.layout or layout
        keys = (name for name in layout.columns if name != layout.role)
        return [name for name in keys if before.type_of(name) != layout.type_of(name)]

    def _require_types(self, chunk: Chunk, layout: Chunk, widened: list[str]) -> None:
        """Refuse now a column that the layout's type would change, as float64 does a long id."""
        for name in layout.columns.keys() - {layout.role}:
            earlier = (*self.state.chunks, *self.pending.chunks) if name in widened else ()
            for one in *earlier, chunk:
                if may_change(one.type_of(name), layout.type_of(name)):
                    in_type(name, one.columns[name], layout.type_of(name))
        if widened and self.state.partial:
            self.state.partial.in_types(layout)

    def _is_time_to_summarise(self, last: Chunk, config: Config) -> bool:
        """Whether to drop rows now. They are kept for exact levels while the budget allows."""
        if not self.takes_parts or self.state.partial or keep_of(config) == Keep.SUMS:
            return bool(self.takes_parts)
        chunks = *self.state.chunks, *self.pending.chunks, last
        room = machine.budget_bytes(config.memory_gb) - sum(chunk.nbytes for chunk in chunks)
        return room < 0 or not budget.rows_fit(sum(chunk.rows for chunk in chunks), config, room)
