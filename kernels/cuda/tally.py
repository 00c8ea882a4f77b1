"""Launchers of tally.cu."""

import math

import torch
from torch import Tensor

from calsweep.kernels.cuda.launch import blocks, launch, same_gpu
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.interface import Summands

_LANES, _LEAST_TILE_ROWS = 8, 512
PROGRAM = Program.of("tally.cu", TEAM_LANES=_LANES)


def weighted_terms(summands: Summands) -> Tensor:
    """[n, 1 + V] in float64. A row's terms lie together, as rows are fetched in sorted order."""
    first = summands.columns[0]
    terms = torch.ones(
        (len(first), 1 + len(summands.columns)), dtype=torch.float64, device=first.device
    )
    for index, column in enumerate(summands.columns, 1):
        terms[:, index] = column
    return terms if summands.weights is None else terms.mul_(summands.weights[:, None])


def find_cells(summands: Summands) -> Tensor:
    positions, cuts = (each.double().contiguous() for each in (summands.columns[0], summands.cuts))
    cells = torch.empty(rows := len(positions), dtype=torch.int32, device=positions.device)
    launch(PROGRAM, "find_cells", (blocks(rows),), positions, cuts, rows, len(cuts), cells)
    return cells


def in_order(keys: Tensor, segments: int) -> tuple[Tensor | None, Tensor]:
    """The rows in the order of their keys, or None if they already are, and the keys so sorted."""
    if segments == 1:
        return None, keys.contiguous()
    ascending, order = keys.sort(stable=True)
    return order, ascending


def sum_rows(terms: Tensor, codes: Tensor, size: int) -> Tensor:
    same_gpu(terms, codes)
    (rows, columns), terms = terms.shape, terms.contiguous()
    if (terms.dtype, codes.dtype, codes.shape) != (torch.float64, torch.int32, (rows,)):
        raise ValueError("float64 terms need one int32 code a row")
    tile_rows = max(_LEAST_TILE_ROWS, math.isqrt(rows))  # one team may have to add up all tiles
    tiles = rows // tile_rows
    tile_sums, sums = terms.new_empty((tiles, columns)), terms.new_empty((size, columns))
    shared = terms, *in_order(codes, size), rows, columns, tile_rows, tile_sums
    launch(PROGRAM, "sum_tiles", (blocks(tiles * columns, _LANES),), *shared)
    launch(PROGRAM, "sum_segments", (blocks(size * columns, _LANES),), *shared, size, sums)
    return sums
