"""The CUDA back end: C++ kernels that NVRTC compiles for the card, launched on torch's stream."""

from calsweep.kernels.cuda.resample import resample, resample_rows
from calsweep.kernels.cuda.softmax import score, sketch, temperature
from calsweep.kernels.cuda.tally import tally
from calsweep.kernels.cuda.vector import vector

__all__ = ["resample", "resample_rows", "score", "sketch", "tally", "temperature", "vector"]
