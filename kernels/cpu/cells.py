"""Finding a value's cell among ascending cuts. A grid over [0, 1] says where to begin."""

import numpy as np

from calsweep.kernels.cpu.launch import Array, inlined, kernel

_PARTS = 2048  # a power of two, so that scaling is exact
_STARTS = np.append(-np.inf, np.arange(1, _PARTS) / _PARTS)


def grid_of(cuts: Array) -> Array:
    """For each part of the grid, the number of cuts below it."""
    return np.searchsorted(cuts, _STARTS).astype(np.uint32)


@inlined
def cell_of(position: float, cuts: Array, grid: Array) -> int:
    """The number of cuts below a position. The last cut is infinite, and NaN is in the first cell."""
    scaled = position * _PARTS if position > 0 else 0.0
    cell = np.uint64(grid[np.uint32(np.int32(scaled if scaled < _PARTS - 1 else _PARTS - 1.0))])
    cell += np.uint64(cuts[cell] < position)  # with no branch, as most parts have one cut at most
    while cuts[cell] < position:
        cell += np.uint64(1)
    return np.int64(cell)  # type: ignore[return-value]


def find_cells(positions: Array, cuts: Array) -> Array:
    """For each position, the number of cuts below it, as int32."""
    cells, ended = np.empty(len(positions), np.int32), np.append(cuts, np.inf)
    _find_cells(np.require(positions, float, ["C", "W"]), ended, grid_of(ended), cells)
    return cells


@kernel
def _find_cells(positions: Array, cuts: Array, grid: Array, cells: Array) -> None:
    for row in range(len(cells)):
        cells[row] = cell_of(positions[row], cuts, grid)
