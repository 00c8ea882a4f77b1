"""The CPU back end: numba kernels on explicit SIMD lanes, run without the GIL.

Beside the functions of `interface.Kernels` it has those for the host alone, which take arrays.
"""

from calsweep.kernels.cpu.hashing import hash_into, hash_pairs, hash_texts
from calsweep.kernels.cpu.resample import draws, resample, resample_rows
from calsweep.kernels.cpu.score import score
from calsweep.kernels.cpu.sketch import sketch
from calsweep.kernels.cpu.sparse import add_at, count_below, in_blocks, weigh
from calsweep.kernels.cpu.tally import find_cells, tally
from calsweep.kernels.cpu.temperature import temperature
from calsweep.kernels.cpu.text import nested_beyond, whole_records
from calsweep.kernels.cpu.trajectories import likeness
from calsweep.kernels.cpu.vector import vector

__all__ = [
    "add_at",
    "count_below",
    "draws",
    "find_cells",
    "hash_into",
    "hash_pairs",
    "hash_texts",
    "in_blocks",
    "likeness",
    "nested_beyond",
    "resample",
    "resample_rows",
    "score",
    "sketch",
    "tally",
    "temperature",
    "vector",
    "weigh",
    "whole_records",
]
