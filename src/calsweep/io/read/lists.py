"""Python lists of tensors or numpy arrays, as a loop collects them: of batches, or of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calsweep.core.errors import InputError
from calsweep.core.lazy import torch


def is_list_of_arrays(values: Any) -> bool:
    is_list = isinstance(values, list | tuple) and len(values)
    return bool(is_list and isinstance(values[0], torch.Tensor | np.ndarray))


def holds_batches(predictions: Sequence[Any], outcomes: Any, are_binary: bool) -> bool:
    """Whether the arrays are batches or rows. 1-D ones are rows, unless each value has a label."""
    if predictions[0].ndim != 1 or are_binary:
        return bool(predictions[0].ndim)
    shapes = [part.shape for part in predictions]
    is_aligned = is_list_of_arrays(outcomes) and shapes == [part.shape for part in outcomes]
    if is_aligned and max(shapes) > (1,) and all(part.sum() == 1 for part in outcomes):
        complaint = "These lists may hold rows with one-hot labels, or batches of binary scores."
        raise InputError(f"{complaint} Join rows with torch.stack, or batches with torch.cat.")
    return is_aligned


def joined(name: str, parts: Any, are_batches: bool) -> Any:
    """Concatenate a list of batches, or stack a list of rows. Anything else is left as it is."""
    if not is_list_of_arrays(parts):
        return parts
    are_batches = are_batches and parts[0].ndim > 0
    if not are_batches and len({getattr(part, "shape", None) for part in parts}) > 1:
        return [part.tolist() if isinstance(part, torch.Tensor) else part for part in parts]
    library: Any = torch if isinstance(parts[0], torch.Tensor) else np
    try:
        return (library.concatenate if are_batches else library.stack)(list(parts))
    except (RuntimeError, TypeError, ValueError) as error:
        way_out = "Pad them, with -100 as the label, or give each to a calsweep.Accumulator."
        raise InputError(f"{name}: its batches cannot be joined ({error}). {way_out}") from None
