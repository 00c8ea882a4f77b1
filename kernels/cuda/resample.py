"""Launchers of resample.cu."""

from torch import Tensor

from calsweep.kernels.cuda.launch import blocks, launch, same_gpu
from calsweep.kernels.cuda.program import THREADS, Program
from calsweep.kernels.cuda.tally import find_cells, in_order, weighted_terms
from calsweep.kernels.interface import Summands, check_summands, weigh_by_draws

_COLUMNS = 6  # that a thread sums at once
_DRAWS_AT_ONCE = 1 << 24
_TILE_REPLICATES = 1 << 21  # tiles × replicates: enough to fill a card, in 100 MB of partial sums
PROGRAM = Program.of("resample.cu", COLUMNS=_COLUMNS)


def resample(sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
    same_gpu(sums, keys)

    def draw(some_keys: Tensor, draws: Tensor) -> None:
        launch(
            PROGRAM, "draw", (len(some_keys), blocks(resamples)), some_keys, seed, resamples, draws
        )

    return weigh_by_draws(sums, keys, resamples, draw, _DRAWS_AT_ONCE)


def resample_rows(summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
    same_gpu(*summands.columns, summands.weights, summands.cuts, keys)
    check_summands(summands, keys)
    terms, cells = weighted_terms(summands), len(summands.cuts) + 1
    order, sorted_cells = in_order(find_cells(summands), cells)
    rows, columns = terms.shape
    tile_rows = THREADS * (1 + rows * resamples // (_TILE_REPLICATES * THREADS))
    tiles = rows // tile_rows
    tile_sums, sums = (terms.new_empty((columns, count, resamples)) for count in (tiles, cells))

    units, across = keys.long().contiguous(), (blocks(resamples), -(-columns // _COLUMNS))
    shared = terms, order, sorted_cells, units, rows, columns, tile_rows, seed, resamples, tile_sums
    launch(PROGRAM, "resample_tiles", (tiles, *across), *shared)
    launch(PROGRAM, "resample_segments", (cells, *across), *shared, cells, sums)
    return sums
