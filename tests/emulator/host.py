"""The CUDA kernels, taking and giving host tensors. For emulated and real cards alike."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from calsweep.kernels import cuda


def upload(tensor):
    """To the GPU with the same strides and the same misalignment."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to("cuda")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class FromHost:
    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(cuda, name)(*tree_map_only(Tensor, upload, arguments))
            return tree_map_only(Tensor, lambda tensor: tensor.cpu(), result)

        return call
