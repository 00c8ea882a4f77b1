"""The CPU back end: numba kernels on explicit SIMD lanes, run without the GIL.

Beside the functions of `interface.Kernels` it has those for the host alone, which take arrays.
"""

from calsweep.kernels.cpu.cells import find_cells
from calsweep.kernels.cpu.derivative_sums import add_derivatives
from calsweep.kernels.cpu.entropy import entropy
from calsweep.kernels.cpu.grouping import count_ordered_pairs, count_runs, first_alike, sort
from calsweep.kernels.cpu.hashing import hash_into, hash_pairs, hash_texts
from calsweep.kernels.cpu.index import Index
from calsweep.kernels.cpu.levels import from_levels, to_levels
from calsweep.kernels.cpu.members import average
from calsweep.kernels.cpu.resample import draws, resample, resample_rows
from calsweep.kernels.cpu.score import score, sum_scores
from calsweep.kernels.cpu.score_sums import add_scores
from calsweep.kernels.cpu.sketch import sketch
from calsweep.kernels.cpu.sparse import add_at, count_below, in_blocks, weigh
from calsweep.kernels.cpu.tables import HostTables
from calsweep.kernels.cpu.tally import add_columns, count_at_least, sum_by_slot, sum_rows
from calsweep.kernels.cpu.temperature import differentiate, sum_derivatives
from calsweep.kernels.cpu.text import nested_beyond, whole_records
from calsweep.kernels.cpu.trajectories import likeness
from calsweep.kernels.cpu.vector import vector

__all__ = [
    "HostTables",
    "Index",
    "add_at",
    "add_columns",
    "add_derivatives",
    "add_scores",
    "average",
    "count_at_least",
    "count_below",
    "count_ordered_pairs",
    "count_runs",
    "differentiate",
    "draws",
    "entropy",
    "find_cells",
    "first_alike",
    "from_levels",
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
    "sort",
    "sum_by_slot",
    "sum_derivatives",
    "sum_rows",
    "sum_scores",
    "to_levels",
    "vector",
    "weigh",
    "whole_records",
]
