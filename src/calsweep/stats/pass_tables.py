"""Where the kernels of one pass sum their rows.

A GPU keeps one set of tables for the whole pass, and they come back once, at its end. On the CPU
each batch has tables of its own, which are added in order, so threads change no bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from calsweep.core.arrays import fetch, send
from calsweep.core.lazy import cpu, cuda, driver, torch
from calsweep.data.keys.slices import Slicing
from calsweep.data.plan import Dataset
from calsweep.kernels.interface import Kernels
from calsweep.kernels.tables import Allocate, Layout, Shape
from calsweep.stats.plan import Plan

Tables = TypeVar("Tables")

_SHARE_OF_A_CARD = 8  # tables may take one in this many of its free bytes
_SMALL_TABLES, _ROW_BYTES = 32 << 20, 64  # beyond both, rows' scores are less to bring back


def layout_of(plan: Plan, dataset: Dataset, slicings: Sequence[Slicing]) -> Layout:
    buckets = 1 if plan.bootstrap.is_exact else plan.bootstrap.buckets
    weights = dataset.census.weight_range if dataset.reader.is_weighted else None
    return Layout(tuple(map(len, slicings)), buckets, plan.bootstrap.buckets_seed, weights)


class PassTables(Generic[Tables]):
    def __init__(
        self, device: torch.device, rows: int, empty: Callable[[Allocate, Any], Tables]
    ) -> None:
        """Prepare a pass over this many rows. `empty` makes tables, given how to allocate them and
        how to send them an array."""
        self._empty, self._device = empty, device
        self._on_card: Tables | None = None
        if device.type == "cuda" and self._suits_the_card(rows):
            allocate = functools.partial(cuda.CardTables.empty, device=device)
            self._on_card = empty(allocate, functools.partial(send, device=device))
        self.kernels: Kernels = cpu if self._on_card is None else cuda  # those beside the tables

    @property
    def is_beside_the_rows(self) -> bool:
        """Whether the tables are on the rows' device. If not, each row's terms must be fetched."""
        return self._device.type == "cpu" or self._on_card is not None

    def _suits_the_card(self, rows: int) -> bool:
        shapes: list[Shape] = []
        self._empty(shapes.append, torch.from_numpy)  # type: ignore[arg-type]
        fetched = sum(8 * shape.width * sum(shape.sizes) for shape in shapes)
        held = sum(map(cuda.CardTables.bytes_of, shapes))
        has_room = held * _SHARE_OF_A_CARD <= driver.free_memory(self._device)
        has_room &= rows < cuda.CardTables.MOST_ROWS
        return has_room and fetched <= max(_SMALL_TABLES, rows * _ROW_BYTES)

    def add(self, kernel: Callable[..., None], rows: int, *arguments: Any) -> Tables | None:
        """Run one of `kernels` on the arguments and the tables, for at most this many rows.

        It gives the tables of these rows, or None if they stay on the card.
        """
        if self._on_card is not None:
            kernel(*arguments, self._on_card)
            return None
        tables = self._empty(functools.partial(cpu.HostTables.empty, rows=rows), torch.from_numpy)
        kernel(*(arguments if self._device.type == "cpu" else fetch(arguments)), tables)
        return tables

    def rest(self) -> Tables | None:
        """Fetch the tables that have stayed on the card."""
        return fetch(self._on_card)
