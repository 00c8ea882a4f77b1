"""The processes that share one job. Each folds its own partitions, and they add up what they got.

Every rank runs the same code, and so reaches the same calls of `total` in the same order. This
class is a process on its own; `tree.py` has the one for several.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from calsweep.core.fold import Item, Part, added, fold
from calsweep.core.monitor import Progress

_RUNS_A_SHARE = 32  # so that a pass over a part of the rows, as a fit's is, has work for every rank
_MOST_UNEVEN = 1.05


class Ranks:
    rank, size = 0, 1
    local_rank: int | None = None  # among those on its machine
    logins: Sequence[str] = ()  # credentials that no other rank is sent
    is_broken = False  # a rank was lost, so this process can only report that and end

    def total(self, part: Part | None, step: str, *, everywhere: bool = True) -> Part:
        """The sum of every rank's part, which uses it up. `step` must be the same on all.

        Unless it is wanted `everywhere`, ranks but the first get None.
        """
        return cast(Part, part)

    def least(self, value: Part, step: str) -> Part:
        """The minimum over ranks, for a choice that all of them must make alike."""
        values: list[Any] = [value]
        return cast(Part, min(self.total(values, step)))

    def fold(
        self,
        step: str,
        partitions: Sequence[Iterator[Item]],
        summarise: Callable[[Item], Part | None],
        workers: int,
        enter_worker: Callable[[], None] = lambda: None,
        *,
        everywhere: bool = True,
        rest: Callable[[], Part | None] = lambda: None,
    ) -> Part:
        """The sum over the batches of every rank's partitions, and of each rank's `rest` then."""

        def watched(item: Item) -> Part | None:
            self.advance()
            return summarise(item)

        with self.advancing():
            part = added(fold(partitions, watched, workers, enter_worker), rest())
        return self.total(part, step, everywhere=everywhere)

    def advancing(self) -> contextlib.AbstractContextManager[None]:
        """Open a block in which a rank that does not `advance` for too long is taken to hang."""
        return contextlib.nullcontext()

    def advance(self) -> None:
        """Show a sign of progress, from any thread. Raise if another rank has failed the job."""

    def progress(self, shown: Progress | None) -> Progress | None:
        """Return the callback for this rank's progress. Rank 0 shows the whole job's in `shown`."""
        return shown

    def begin(self, job: object) -> None:
        """Hand the other ranks their next job. Only rank 0 calls this."""

    def together(self, work: Callable[[], Part]) -> Part:
        """Do a job that every rank does. If it fails on any, it raises on all."""
        return work()

    def close(self, status: int = 0) -> None:
        """Let the other ranks end with this exit status. Rank 0 calls this after the last job."""


ALONE = Ranks()


class Piece(NamedTuple):
    """Rows that are best read whole, such as a row group."""

    shard: int
    rows: range  # of the shard
    size: float  # stored bytes


def deal(pieces: Sequence[Piece], ranks: int) -> list[list[Piece]]:
    """Share pieces out: runs of them go in order to the rank with the fewest bytes so far.

    A piece is cut only where it would make a share uneven, as its later rows then cost the
    decoding of its earlier ones.
    """
    quota = sum(piece.size for piece in pieces) / ranks
    shares: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for shard, rows, size in _runs(pieces, quota / _RUNS_A_SHARE):
        row_bytes = size / len(rows)
        while rows:
            load, rank = loads[0]
            count = len(rows)
            if load + count * row_bytes > quota * _MOST_UNEVEN:
                count = max(1, round((quota - load) / row_bytes))
            taken, rows = rows[:count], rows[count:]
            shares[rank].append(Piece(shard, taken, len(taken) * row_bytes))
            heapq.heapreplace(loads, (load + len(taken) * row_bytes, rank))
    return shares


def _runs(pieces: Sequence[Piece], most_bytes: float) -> list[Piece]:
    runs: list[Piece] = []
    for shard, rows, size in pieces:
        if runs and runs[-1].shard == shard and runs[-1].size + size <= most_bytes:
            last = runs.pop()
            rows, size = range(last.rows.start, rows.stop), last.size + size
        runs.append(Piece(shard, rows, size))
    return runs
