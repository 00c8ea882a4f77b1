"""Files of arrays that can be mapped into memory: NumPy's, safetensors' and PyTorch's."""

from __future__ import annotations

import functools
import io
import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.io.read.given import addressable

Arrays = dict[str, Any]  # of numpy or torch, by name. A file's only array has the name ""
File = str | bytes  # a path, which is mapped, or the content

_SAVE_TENSORS = (
    "Save a dict of tensors, as in torch.save({'logits': logits, 'label': labels}, FILE)."
)


class ArrayFormat(NamedTuple):
    title: str
    load: Callable[[File], Arrays]
    may_map: Callable[[str], bool] = lambda _path: True


def _load_npy(file: File) -> Arrays:
    if isinstance(file, bytes):
        stream = io.BytesIO(file)
        array = np.lib.format.read_array(stream, allow_pickle=False)
        left = len(file) - stream.tell()
    else:
        array = np.lib.format.open_memmap(file, "r")
        left = os.path.getsize(file) - array.offset - array.nbytes
    if left:
        raise InputError(
            "more follows its array, as when numpy.save is called on one file for each batch. Join "
            "the batches with numpy.concatenate, and save them once."
        )
    return {"": array}


def _load_safetensors(file: File) -> Arrays:
    from safetensors.torch import load, load_file

    return load(file) if isinstance(file, bytes) else load_file(file)


def _load_pt(file: File) -> Arrays:
    is_path = isinstance(file, str)
    stored = file if isinstance(file, str) else io.BytesIO(file)
    try:
        content = torch.load(stored, map_location="cpu", weights_only=True, mmap=is_path)
    except pickle.UnpicklingError as error:  # its message advises to run the file's code
        named = re.search(r"GLOBAL (\S+)", str(error))
        fault = "it is damaged, has its own pickle_protocol, or holds more than tensors"
        fault = f"it holds {named[1]}" if named else fault
        raise InputError(f"{fault}, and only tensors are ever loaded. {_SAVE_TENSORS}") from None
    return dict(_tensors_in(content, ""))


def _tensors_in(content: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor, or those of nested dicts and tuples, each with its path as its name."""
    if isinstance(content, tuple):
        content = {f"column_{place}": member for place, member in enumerate(content, 1)}
    if isinstance(content, dict):
        for key, member in content.items():
            yield from _tensors_in(member, f"{name}.{key}" if name else str(key))
    elif isinstance(content, torch.Tensor):
        yield name, content
    elif name and isinstance(content, int | float):  # such as the step: no column, as if a tensor
        yield name, torch.tensor(float(content))
    else:
        what = f"{name!r} in it is" if name else "it holds"
        way_out = "Join batches with torch.cat. " if isinstance(content, list) else ""
        raise InputError(
            f"{what} a {type(content).__name__}, not a tensor. {way_out}{_SAVE_TENSORS}"
        )


ARRAY_FORMATS = {
    ".npy": ArrayFormat("a NumPy array", _load_npy),
    ".safetensors": ArrayFormat("safetensors", _load_safetensors),
    # torch maps only the zip files that it has written since 1.6.
    **dict.fromkeys(
        (".pt", ".pth"), ArrayFormat("PyTorch's tensors", _load_pt, zipfile.is_zipfile)
    ),
}


def as_numpy(name: str, array: Any, rows: slice) -> np.ndarray:
    """View some rows of an array or a tensor. bfloat16, which Arrow lacks, becomes float32."""
    if isinstance(array, np.ndarray):
        return array[rows]
    part = addressable(name, array)[rows]
    return (part.float() if part.dtype == torch.bfloat16 else part).numpy()


def require_column(
    where: str, shape: tuple[int, ...], dtype: np.dtype[Any], has_members: bool = False
) -> None:
    """Refuse an array that does not have a number, a text or a vector for each row."""
    if dtype.names:
        raise InputError(f"{where} has fields. Save each as an array, with numpy.savez.")
    if dtype.kind not in "biufSU":
        raise InputError(
            f"{where} is of the type {dtype}. Save numbers or text, as with astype(float) or "
            "astype(str): objects are pickles, which are never read."
        )
    is_column = bool(shape) and sum(size > 1 for size in shape[1:]) <= 1
    if len(shape) == 3 and not (is_column or has_members):
        raise InputError(
            f"{where} has the shape {shape}. Make it [rows, classes] or [rows]. Or for an "
            "ensemble, make it [rows, members, classes], and set data.members=true. It must then "
            "be named as the predictions are, such as `logits`."
        )
    is_column |= len(shape) == 3
    if not is_column or min(shape) < 0 or not math.prod(shape[1:]) * dtype.itemsize:
        raise InputError(f"{where} has the shape {shape}. Make it [rows, classes] or [rows].")


def require_one_length(file: object, lengths: dict[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        sizes = listing(f"{name}: {length}" for name, length in lengths.items())
        raise InputError(f"{file}: its arrays differ in length ({sizes}). Align them.")


def as_column(part: np.ndarray, has_members: bool = False) -> pa.Array:
    """Copy rows [n] or [n, K] into Arrow, or those with an axis of members."""
    dtype = np.dtype("f8") if part.dtype.kind == "f" and part.itemsize > 8 else part.dtype
    flat = pa.array(np.array(part, dtype.newbyteorder("="), order="C").ravel())
    if dtype.kind == "S":
        flat = flat.cast(pa.string())
    if has_members:
        return functools.reduce(pa.FixedSizeListArray.from_arrays, part.shape[:0:-1], flat)
    width = math.prod(part.shape[1:])
    return pa.FixedSizeListArray.from_arrays(flat, width) if width > 1 else flat
