"""Finding a value's cell among ascending cuts. A grid over [0, 1] says where to begin."""

import numpy as np

from calsweep.kernels.cpu.lanes import WIDTH, full, load_first, store, where
from calsweep.kernels.cpu.launch import Array, inlined, kernel

_FEW_CUTS = 24  # up to which comparing with each is faster than the grid
_PARTS = 2048  # a power of two, so that scaling is exact
_STARTS = np.append(-np.inf, np.arange(1, _PARTS) / _PARTS)


def grid_of(cuts: Array) -> Array:
    """For each part of the grid, the number of cuts below it."""
    return np.searchsorted(cuts, _STARTS).astype(np.uint32)


@inlined
def _cell_of(position: float, cuts: Array, grid: Array) -> int:
    """The number of cuts below a position."""
    scaled = position * _PARTS if position > 0 else 0.0
    cell = np.uint64(grid[np.uint32(np.int32(scaled if scaled < _PARTS - 1 else _PARTS - 1.0))])
    cell += np.uint64(cuts[cell] < position)  # with no branch, as most parts have one cut at most
    while cuts[cell] < position:
        cell += np.uint64(1)
    return np.int64(cell)  # type: ignore[return-value]


@inlined
def fill_cells(positions: Array, cuts: Array, grid: Array, cells: Array) -> None:
    """Count the cuts below each position, as int64. The last is infinite, and none is below NaN."""
    if len(cuts) > _FEW_CUTS:
        for at in range(len(positions)):
            cells[at] = _cell_of(positions[at], cuts, grid)
        return
    for first in range(0, len(positions), WIDTH):
        some, below = load_first(positions, first, len(positions) - first, 0.0), full(cells, 0)
        for at in range(len(cuts) - 1):
            below = below + where(some > cuts[at], full(cells, 1), 0)
        store(cells, first, below, len(positions) - first)


def find_cells(positions: Array, cuts: Array) -> Array:
    """For each position, the number of cuts below it."""
    cells, ended = np.empty(len(positions), np.int64), np.append(cuts, np.inf)
    _find_cells(np.require(positions, float, ["C", "W"]), ended, grid_of(ended), cells)
    return cells


@kernel
def _find_cells(positions: Array, cuts: Array, grid: Array, cells: Array) -> None:
    fill_cells(positions, cuts, grid, cells)
