"""The CUDA kernels, taking and giving host tensors. For emulated and real cards alike."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from calsweep.kernels import cpu, cuda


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


def summed(kernels, name, empty, *arguments):
    """Run a kernel on new tables. In what it gives, each set is a list of arrays [slots, terms]."""
    if kernels is cpu:
        rows = max(
            tensor.shape[-1] if name.startswith("add") else len(tensor)
            for tensor in tree_leaves(arguments)
            if isinstance(tensor, Tensor)
        )
        tables = empty(functools.partial(cpu.HostTables.empty, rows=rows), torch.from_numpy)
    else:
        allocate = functools.partial(cuda.CardTables.empty, device=torch.device("cuda"))
        tables = empty(allocate, lambda array: torch.from_numpy(array).to("cuda"))
        arguments = tree_map_only(Tensor, upload, arguments)
    getattr(cpu if kernels is cpu else cuda, name)(*arguments, tables)

    def dense(table, size):
        if table.slots is None:
            return table.terms
        np.add.at(terms := np.zeros((size, table.terms.shape[1])), table.slots, table.terms)
        return terms

    def on_host(part):
        if hasattr(part, "read"):
            return list(map(dense, part.read(), part.sizes))
        return part.cpu() if isinstance(part, Tensor) else part

    return tables._make(map(on_host, tables))
