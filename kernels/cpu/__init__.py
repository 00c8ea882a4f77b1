"""The CPU back end: numba kernels on explicit SIMD lanes, run without the GIL."""

from calsweep.kernels.cpu.resample import resample, resample_rows
from calsweep.kernels.cpu.score import score
from calsweep.kernels.cpu.tally import tally
from calsweep.kernels.cpu.temperature import temperature
from calsweep.kernels.cpu.vector import vector

__all__ = ["resample", "resample_rows", "score", "tally", "temperature", "vector"]
