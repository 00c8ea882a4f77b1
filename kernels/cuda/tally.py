"""Launchers of tally.cu."""

import math

import torch
from torch import Tensor

from calsweep.kernels.cuda.launch import blocks, launch, same_gpu
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.interface import Summands, Tallies, check_summands

_LANES, _LEAST_TILE_ROWS = 8, 512
PROGRAM = Program.of("tally.cu", TEAM_LANES=_LANES)


def tally(summands: Summands, buckets: Tensor, bucket_count: int) -> Tallies:
    same_gpu(*summands.columns, summands.weights, summands.cuts, buckets)
    check_summands(summands, buckets)
    cells = len(summands.cuts) + 1
    keys = find_segments(summands, buckets, bucket_count)
    sums, counts = sum_by_key(weighted_terms(summands), keys, cells * bucket_count)
    return Tallies(sums.view(-1, cells, bucket_count), counts.view(cells, bucket_count).sum(1))


def weighted_terms(summands: Summands) -> Tensor:
    """[n, 1 + V] in float64. A row's terms lie together, as rows are fetched in sorted order."""
    first = summands.columns[0]
    terms = torch.ones(
        (len(first), 1 + len(summands.columns)), dtype=torch.float64, device=first.device
    )
    for index, column in enumerate(summands.columns, 1):
        terms[:, index] = column
    return terms if summands.weights is None else terms.mul_(summands.weights[:, None])


def find_segments(summands: Summands, buckets: Tensor | None, bucket_count: int) -> Tensor:
    positions, cuts = (
        column.double().contiguous() for column in (summands.columns[0], summands.cuts)
    )
    if (len(cuts) + 1) * bucket_count >= 2**31:
        raise ValueError("cells × buckets must fit in int32")
    rows, buckets = len(positions), None if buckets is None else buckets.contiguous()
    keys = torch.empty(rows, dtype=torch.int32, device=positions.device)
    launch(
        PROGRAM,
        "find_segments",
        (blocks(rows),),
        positions,
        cuts,
        buckets,
        rows,
        len(cuts),
        bucket_count,
        keys,
    )
    return keys


def in_order(keys: Tensor, segments: int) -> tuple[Tensor | None, Tensor]:
    """The rows in the order of their keys, or None if they already are, and the keys so sorted."""
    if segments == 1:
        return None, keys.contiguous()
    ascending, order = keys.sort(stable=True)
    return order, ascending


def sum_by_key(terms: Tensor, keys: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """The sums [columns, segments] of terms [n, columns], and the rows in each segment."""
    rows, columns = terms.shape
    tile_rows = max(_LEAST_TILE_ROWS, math.isqrt(rows))  # one team may have to add up all tiles
    tiles = rows // tile_rows
    tile_sums, sums = terms.new_empty((tiles, columns)), terms.new_empty((columns, segments))
    counts = torch.empty(segments, dtype=torch.int64, device=terms.device)
    shared = terms, *in_order(keys, segments), rows, columns, tile_rows, tile_sums
    launch(PROGRAM, "sum_tiles", (blocks(tiles * columns, _LANES),), *shared)
    grid = (blocks(segments * columns, _LANES),)
    launch(PROGRAM, "sum_segments", grid, *shared, segments, sums, counts)
    return sums, counts
