"""A GPU made of the CPU: the real .cu files on emulated threads, behind a stand-in driver.

cuda.h, runtime.cpp   the card: a process, under sanitisers, that runs one program's kernels
card.py               building that process, and talking to it
tensors.py            torch's CUDA tensors, with its rules on mixing devices, and its streams
gpu.py                NVIDIA's Python bindings, and putting all of this in place
libcuda.cpp           the driver library, for the one test that goes through the real bindings
"""
