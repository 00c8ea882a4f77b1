"""`calsweep.Accumulator`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from calsweep.config import record
from calsweep.config.documents import Document, GivenConfig, read_given
from calsweep.core import forks, limits
from calsweep.core.errors import InputError
from calsweep.core.messages import warn
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.engine import in_memory
from calsweep.engine.partial import Partial
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.chunks import Chunk, join
from calsweep.io.read.memory import MemorySource, Offset
from calsweep.io.results.frames import Results
from calsweep.stream import distributed
from calsweep.stream.held import Held
from calsweep.stream.locking import StateLock, without_modes
from calsweep.stream.reduce import may_shard, reducer_for
from calsweep.stream.replicas import originals
from calsweep.stream.sharded import on_this_rank
from calsweep.stream.state import State, settings_of


class Accumulator:
    """Measure a loop's predictions batch by batch, as `calsweep.evaluate` would all at once.

    Any thread may call it. A call that is interrupted has done all of its work, or none.

    Args:
        overrides: Settings as `key=value`.
        sketch: If something is fitted, keep sketches of logits that have over 28 classes.
        config: Settings as for `calsweep.run`, which the overrides go over.
    Raises:
        InputError: For bad settings.
    """

    def __init__(
        self, overrides: Sequence[str] = (), *, sketch: bool = True, config: GivenConfig = None
    ) -> None:
        self._start(in_memory.listed(overrides), read_given(config), sketch)

    def _start(self, overrides: list[str], documents: list[Document], sketch: bool) -> None:
        self._overrides, self._documents, self._sketch = overrides, documents, sketch
        self._configs: dict[tuple[str | None, bool], Config] = {}
        config = self._config_for(None, True)
        if config.data.labels_path:
            raise InputError(
                "An Accumulator takes each batch with its labels. For data.labels_path, use "
                "calsweep.evaluate, or save the predictions and use calsweep.run."
            )
        self._may_shard = may_shard(config, sketch)
        # It is only ever replaced as a whole, so reading it takes no lock.
        self._held, self._lock = Held.of(State()), StateLock()

    def reset(self) -> None:
        """Forget every batch."""
        with self._lock.of_threads:
            self._held = Held.of(State())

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
        forks.make_safe()
        if probs is confidence is correct is data is None and class_dim == -1:
            with self._lock.of_threads:
                if usual := self._held.plus_usual(logits, labels):
                    self._held = usual
                    return
        with self._lock.of_threads, without_modes():
            arguments = Arguments(logits, probs, confidence, labels, correct, data, class_dim)
            arguments, shards = on_this_rank(arguments.joined(), self._may_shard)
            chunk = arguments.chunk(self._config_for(arguments.role, True))
            if not chunk.rows:
                return
            held, config = self._held, self._config(chunk)
            with self._lock.on_stream(chunk):
                reducer = held.reducer or reducer_for(chunk, config, self._sketch, shards)
                first_rows = held.first_rows.checked(chunk, config, shards)
                if first_rows is not held.first_rows or not held.reducer:
                    held = held._replace(reducer=reducer, first_rows=first_rows)
                chunk = reducer(chunk, shards)
                held = held.plus(chunk, config)
            self._held = held.expecting_more_like(chunk, config) if arguments.are_plain else held

    def compute(self, *, sync: bool = True, group: Any = None) -> Results:
        """The results of every batch so far. More may follow.

        Args:
            sync: If torch.distributed is running, take the batches of all ranks. Every rank must
                then call this, and each gets the same results. Ranks that hold the very same rows
                count once.
            group: Take the batches of this process group's ranks alone, and count them all. Name
                the ranks that hold different rows, such as those of data parallelism.

        Raises:
            InputError: For a bad row, or if there are none.
        """
        forks.make_safe()
        if group is not None and not sync:
            raise InputError("Pass group=, or sync=False for this rank alone, but not both.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.torch_as_it_starts())
            stack.enter_context(self._lock.on_stream())
            ranks = ALONE
            if sync and (group is not None or distributed.world() is not None):
                stack.enter_context(distributed.EXCHANGING)
                ranks = distributed.ranks(group)
            results = ranks.together(lambda: self._compute(self._held, ranks, group is None))
        warn(results.jobs["warnings"][0])
        return results

    def merge(self, other: Accumulator) -> Self:
        """Add the batches of another with the same settings, after these. It stays as it is."""
        if not isinstance(other, Accumulator):
            raise InputError("merge takes an Accumulator. For a saved state, use load_state_dict.")
        self._require_settings(other._settings())
        with without_modes(), other._lock.on_stream():
            theirs = other._held.settled()
        if not theirs.layout:
            return self
        with self._lock.of_threads, without_modes(), self._lock.on_stream(*theirs.chunks):
            held, config = self._held, self._config(theirs.layout)
            if theirs.partial:
                held = held.summarised(config, theirs)
            for chunk in theirs.chunks:
                held = held.plus(chunk, config, is_ours=True)
            self._held = held
        return self

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, as tensors and plain values."""
        with devices.torch_as_it_starts(), self._lock.on_stream():
            return {"settings": self._settings(), **self._held.settled().plain()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with a copy of that of an accumulator with the same settings."""
        with self._lock.of_threads, devices.torch_as_it_starts():
            try:
                loaded, settings = State.from_plain(state), settings_of(state)
            except (LookupError, TypeError) as error:
                raise InputError(f"This is not an Accumulator's state: {error!r}.") from None
            self._require_settings(settings)
            with self._lock.on_stream(*loaded.chunks):
                self._held = Held.of(loaded)

    def __getstate__(self) -> dict[str, Any]:
        documents = list(map(tuple, self._documents))
        return {"overrides": self._overrides, "documents": documents, "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        documents = [Document(*one) for one in pickled.get("documents", ())]
        self._start(pickled["overrides"], documents, pickled["state"]["settings"]["sketch"])
        self.load_state_dict(pickled["state"])

    def _config_for(self, role: str | None, has_sequences: bool) -> Config:
        key = role, has_sequences
        if key not in self._configs:
            self._configs[key] = in_memory.config_for(self._overrides, self._documents, *key)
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

    @devices.explaining_lack_of_memory(is_of_a_loop=True)
    def _compute(self, held: Held, ranks: Ranks, may_repeat: bool) -> Results:
        """Run the job on every rank's rows. If they `may_repeat`, copies count once."""
        state = held.settled()
        ours = _Share(self._settings(), state.layout, state.end, bool(state.partial))
        shares = ranks.total([ours], "the ranks' rows")
        for share in shares:
            self._require_settings(share.settings)
        layouts = [share.layout for share in shares if share.layout]
        if not layouts:
            raise InputError("There are no rows. Call update first.")
        layout, sizes = join(layouts), [share.size for share in shares]
        config, is_part = self._config(layout), any(share.has_summary for share in shares)
        if ranks.size > 1:
            ranks.logins = record.logins_in([config])

        rows, copies = [size.rows for size in sizes], {}
        if may_repeat and len(set(filter(None, rows))) < len(layouts):
            if is_part and state.chunks:
                state = held.summarised(config).state
            copies = {
                r: first for r, first in enumerate(originals(state, rows, ranks)) if r != first
            }
            sizes = [Offset() if rank in copies else size for rank, size in enumerate(sizes)]
            state = State() if ranks.rank in copies else state

        starts = list(itertools.accumulate(sizes, Offset.plus, initial=Offset()))
        before = starts[ranks.rank]._replace(batches=0)
        earlier: tuple[Partial, ...] = ()
        if state.partial:
            earlier = (state.partial.in_types(layout)._replace(rows_before=before.rows),)
        start = before.plus(state.start)
        source = MemorySource(layout, state.chunks, start, starts[-1].rows, ranks, is_part)
        source.warnings += _doubts_about(copies, rows, layout)
        tables = in_memory.run_on(source, config, earlier)
        results = [in_memory.results_of(tables, source, config)] if tables else []
        return ranks.total(results, "the results")[0]


class _Share(NamedTuple):
    """What a rank tells the others."""

    settings: dict[str, Any]
    layout: Chunk | None
    size: Offset
    has_summary: bool


def _doubts_about(copies: Mapping[int, int], rows: Sequence[int], layout: Chunk) -> list[str]:
    """Warn of a rank that was taken for a copy of another, if it could be so by chance."""
    has_vectors = layout.predictions is not None and layout.predictions.ndim == 2
    for rank, first in copies.items():
        if not has_vectors or rows[rank] < limits.ROWS_BEYOND_CHANCE:
            return [
                f"Ranks {first} and {rank} hold the very same rows, which count once. If they are "
                "different examples, name the ranks that differ with compute(group=)."
            ]
    return []
