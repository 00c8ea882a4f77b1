"""The CUDA back end: C++ kernels that NVRTC compiles for the card, launched on torch's stream."""

from calsweep.kernels.cuda.resample import resample, resample_rows
from calsweep.kernels.cuda.softmax import differentiate, score, sketch, sum_derivatives, sum_scores
from calsweep.kernels.cuda.sums import add_columns, add_derivatives, add_scores
from calsweep.kernels.cuda.tables import CardTables
from calsweep.kernels.cuda.tally import sum_rows
from calsweep.kernels.cuda.vector import vector

__all__ = [
    "CardTables",
    "add_columns",
    "add_derivatives",
    "add_scores",
    "differentiate",
    "resample",
    "resample_rows",
    "score",
    "sketch",
    "sum_derivatives",
    "sum_rows",
    "sum_scores",
    "vector",
]
