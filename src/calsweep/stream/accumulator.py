"""`calsweep.Accumulator`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from calsweep.config import record
from calsweep.core import forks, machine
from calsweep.core.errors import InputError
from calsweep.core.messages import warn
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Keep
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.kinds.multilabel import by_class
from calsweep.engine import budget, in_memory
from calsweep.engine.inputs import Inputs
from calsweep.engine.partial import Partial
from calsweep.engine.pipeline import summarise_so_far
from calsweep.engine.planner import keep_of, make_plan
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.chunks import Chunk, join
from calsweep.io.read.memory import MemorySource, Offset
from calsweep.io.results.frames import Results
from calsweep.stream import distributed
from calsweep.stream.pending import Pending
from calsweep.stream.reduce import Reducer, reducer_for
from calsweep.stream.screen import FirstRows, check_predictions, looks_bad
from calsweep.stream.state import State, settings_of

_PART_BYTES = 8 << 20


class Accumulator:
    """Measure a loop's predictions batch by batch, as `calsweep.evaluate` would all at once.

    Args:
        overrides: Settings as `key=value`.
        sketch: If something is fitted, keep sketches of logits that have over 28 classes.

    Raises:
        InputError: For bad settings.
    """

    _state: State
    _pending: Pending  # the batches after those
    _reducer: Reducer | None  # None until a batch has passed the whole check

    def __init__(self, overrides: Sequence[str] = (), *, sketch: bool = True) -> None:
        self._overrides, self._sketch = in_memory.listed(overrides), sketch
        self._configs: dict[tuple[str | None, bool], Config] = {}
        self._data = self._config_for(None, True).data
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        self._adopt(State())

    def update(
        self,
        logits: Any = None,
        labels: Any = None,
        *,
        probs: Any = None,
        confidence: Any = None,
        correct: Any = None,
        data: Any = None,
        class_dim: int | None = -1,
    ) -> None:
        """Add a batch, given as to `calsweep.evaluate`.

        Raises:
            InputError: For a bad batch, which is then not added. A bad row that only a later check
                finds is raised by a later `update`, or by `compute`.
        """
        arguments = Arguments(logits, probs, confidence, labels, correct, data, class_dim).joined()
        forks.make_safe()
        chunk = arguments.chunk(self._config_for(arguments.role, True))
        if not chunk.rows:
            return
        reducer = self._reducer or reducer_for(chunk, self._config(chunk), self._sketch)
        self._first_rows.check(chunk, self._config)
        self._add(reducer(chunk))
        self._reducer = reducer

    def compute(self, *, sync: bool = True) -> Results:
        """The results of every batch so far. More may follow.

        Args:
            sync: If torch.distributed is running, take the batches of all ranks. Every rank must
                then call this, and each gets the same results.

        Raises:
            InputError: For a bad row, or if there are none.
        """
        forks.make_safe()
        ranks = distributed.ranks() if sync else ALONE
        with devices.torch_as_it_starts():
            results = ranks.together(lambda: self._compute(ranks))
        warn(results.jobs["warnings"][0])
        return results

    def merge(self, other: Accumulator) -> Self:
        """Add the batches of another with the same settings, after these. It stays as it is."""
        self._require_settings(other._settings())
        ours, theirs = self._settled(), other._settled()
        if not theirs.layout:
            return self
        layout = join([ours.layout, theirs.layout]) if ours.layout else theirs.layout
        ours = replace(ours, layout=layout)
        if theirs.partial:
            ours = self._summarised(ours, theirs)
        self._adopt(replace(ours, chunks=ours.chunks + theirs.chunks))
        return self

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, as tensors and plain values."""
        return {"settings": self._settings(), **self._settled().plain()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with that of an accumulator with the same settings."""
        try:
            loaded, settings = State.from_plain(state), settings_of(state)
        except (KeyError, TypeError) as error:
            raise InputError(f"This is not an Accumulator's state: {error!r}.") from None
        self._require_settings(settings)
        self._adopt(loaded)

    def __getstate__(self) -> dict[str, Any]:
        return {"overrides": self._overrides, "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        sketch = pickled["state"]["settings"]["sketch"]
        Accumulator.__init__(self, pickled["overrides"], sketch=sketch)
        self.load_state_dict(pickled["state"])

    def _add(self, chunk: Chunk) -> None:
        layout = self._pending.layout_with(chunk)
        is_full = self._pending.is_full_with(chunk)
        if self._reducer is None:
            self._check(chunk, layout)
        summarises = is_full and self._is_time_to_summarise(chunk)  # which checks every row too
        if not summarises and looks_bad(chunk, self._data):
            self._check(chunk, layout)
        if is_full:
            is_ours = summarises or self._pending.chunks  # then it is dropped or copied anyway
            joined = join([*self._pending.chunks, chunk]) if is_ours else chunk.copied()
            state = replace(self._state, layout=layout, chunks=(*self._state.chunks, joined))
            self._state = self._summarised(state) if summarises else state
            self._pending.clear(layout)
        else:
            self._pending.add(chunk, layout)

    def _adopt(self, state: State) -> None:
        self._state, self._pending = state, Pending(_PART_BYTES, state.layout)
        self._reducer, self._takes_parts = None, False
        self._first_rows = FirstRows("add the setting data.{role}={role}")

    def _settled(self) -> State:
        """The state, with the pending batches in it."""
        if self._pending.chunks:
            chunks = *self._state.chunks, join(self._pending.chunks)
            return replace(self._state, layout=self._pending.layout, chunks=chunks)
        return self._state

    def _config_for(self, role: str | None, has_sequences: bool) -> Config:
        key = role, has_sequences
        if key not in self._configs:
            self._configs[key] = in_memory.config_for(self._overrides, *key)
        return self._configs[key]

    def _config(self, layout: Chunk) -> Config:
        return self._config_for(layout.role, layout.has_sequences)

    def _settings(self) -> dict[str, Any]:
        config = record.recorded_config(self._config_for(None, True))
        return {"config": config, "sketch": self._sketch}

    def _require_settings(self, theirs: Mapping[str, Any]) -> None:
        is_same = record.gives_the_same(theirs["config"], self._config_for(None, True), None)
        if not is_same or theirs["sketch"] != self._sketch:
            raise InputError("The accumulators have different settings. Make them with the same.")

    def _check(self, chunk: Chunk, layout: Chunk) -> None:
        """Check all that a job would of this batch alone. It waits for the device."""
        start = functools.reduce(Offset.after, self._pending.chunks, self._state.end)
        config = self._config(layout)
        source = by_class(MemorySource(layout, [chunk], start, is_part=True), config)
        with devices.torch_as_it_starts():
            plan = make_plan(Inputs(source, None, more_may_follow=True), config, Monitor())
            check_predictions(plan)
        self._takes_parts = not plan.keeps.whole_source

    def _is_time_to_summarise(self, last: Chunk) -> bool:
        """Whether to drop rows now. They are kept for exact levels while the budget allows."""
        config = self._config(last)
        if not self._takes_parts or self._state.partial or keep_of(config) == Keep.SUMS:
            return self._takes_parts
        chunks = *self._state.chunks, *self._pending.chunks, last
        room = machine.budget_bytes(config.memory_gb) - sum(chunk.nbytes for chunk in chunks)
        return room < 0 or not budget.rows_fit(sum(chunk.rows for chunk in chunks), config, room)

    def _summarised(self, state: State, later: State | None = None) -> State:
        """Add a state's chunks to its summary, and then the summary of a `later` state."""
        assert state.layout
        layout, end, partials = state.layout, state.end, [state.partial]
        if later and later.partial:
            partials.append(later.partial._replace(rows_before=end.rows))
            end = end.plus(later.start)
        earlier = tuple(partial.in_types(layout) for partial in partials if partial)
        source = MemorySource(layout, state.chunks, state.start, end.rows, is_part=True)
        inputs = Inputs(source, None, earlier=earlier, more_may_follow=True)
        return State(layout, summarise_so_far(inputs, self._config(layout)), end)

    def _compute(self, ranks: Ranks) -> Results:
        state = self._settled()
        ours = _Share(self._settings(), state.layout, state.end, bool(state.partial))
        shares = ranks.total([ours], "the ranks' rows")
        for share in shares:
            self._require_settings(share.settings)
        layouts = [share.layout for share in shares if share.layout]
        if not layouts:
            raise InputError("There are no rows. Call update first.")
        layout = join(layouts)
        sizes = [share.size for share in shares]
        starts = list(itertools.accumulate(sizes, Offset.plus, initial=Offset()))
        before, config = starts[ranks.rank]._replace(batches=0), self._config(layout)
        earlier: tuple[Partial, ...] = ()
        if state.partial:
            earlier = (state.partial.in_types(layout)._replace(rows_before=before.rows),)
        start, is_part = before.plus(state.start), any(share.has_summary for share in shares)
        source = MemorySource(layout, state.chunks, start, starts[-1].rows, ranks, is_part)
        tables = in_memory.run_on(source, config, earlier)
        results = [in_memory.results_of(tables, source, config)] if tables else []
        return ranks.total(results, "the results")[0]


class _Share(NamedTuple):
    """What a rank tells the others."""

    settings: dict[str, Any]
    layout: Chunk | None
    size: Offset
    has_summary: bool
