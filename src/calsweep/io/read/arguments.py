"""Flatten the arrays that are passed to the API into one row for each prediction."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.errors import InputError, in_row, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Config, Data
from calsweep.io.read import frames, lists, types
from calsweep.io.read.cells import SAMPLE_ROWS, ShapeError
from calsweep.io.read.chunks import Chunk, Shape, as_arrow
from calsweep.io.read.given import addressable, as_rows, is_addressable
from calsweep.io.read.nested import NOT_ONE_HOT, extractions
from calsweep.io.read.uses import ColumnUses

_ROLES = "logits", "probs", "confidence"
_ROWS_FIRST = "Stack members as [rows, members, classes], as torch.stack(members, 1) does."
_SCALARS = str, bytes, int, float, np.generic, pa.Scalar, type(None)


class Arguments(NamedTuple):
    """The data arguments of `calsweep.evaluate`."""

    logits: Any
    probs: Any
    confidence: Any
    labels: Any
    correct: Any
    data: Any
    class_dim: int | None

    def joined(self) -> Arguments:
        """Join each list of tensors, whether it holds batches or rows."""
        predictions = getattr(self, self.role or "logits")
        outcomes = self.labels if self.correct is None else self.correct
        is_list = lists.is_list_of_arrays(predictions)
        if not (is_list or lists.is_list_of_arrays(outcomes)):
            return self
        are_binary = self.role == "confidence" or self.class_dim is None
        are_batches = not is_list or lists.holds_batches(predictions, outcomes, are_binary)
        names = *_ROLES, "labels", "correct"
        changed = {name: lists.joined(name, getattr(self, name), are_batches) for name in names}
        if isinstance(self.data, Mapping) and are_batches:
            columns = self.data.items()
            changed["data"] = {name: lists.joined(name, values, True) for name, values in columns}
        return self._replace(**changed)

    @property
    def role(self) -> str | None:
        if self.probs is None and self.confidence is None:  # as at most calls, which must be quick
            return None if self.logits is None else "logits"
        roles = [role for role, values in zip(_ROLES, self, strict=False) if values is not None]
        if len(roles) > 1:
            raise InputError(f"Pass only one of {' and '.join(f'{role}=' for role in roles)}.")
        return roles[0]

    def has_sequences(self, has_members: bool = False) -> bool:
        values = getattr(self, self.role or "logits")
        of_a_row = has_members + (self.class_dim is not None and self.role != "confidence")
        return isinstance(values, torch.Tensor | np.ndarray) and values.ndim > 1 + of_a_row

    @property
    def names(self) -> list[str]:
        """The names of the columns in `data`."""
        with _reading():
            return list(frames.columns_of(self.data))

    def chunk(self, config: Config) -> Chunk:
        """The arguments as a chunk, which may share the caller's memory, and be `Unflattened`."""
        data = config.data
        if self.are_plain and not (data.multilabel or data.members) and data.label != "logits":
            logits = self.logits.detach() if self.logits.requires_grad else self.logits
            columns = {"logits": logits, config.data.label: self.labels}
            return Chunk(columns, [tuple(self.labels.shape)], "logits", False)
        with _reading():
            return _with_extracted(self._chunk(self.role, config.data), config)

    @property
    def are_plain(self) -> bool:
        """Whether they are two tensors that need no change, as in most calls from a loop."""
        logits, probs, confidence, labels, correct, data, class_dim = self
        return (
            type(logits) is type(labels) is torch.Tensor
            and probs is confidence is correct is data is None
            and class_dim == -1
            and logits.layout == labels.layout == torch.strided
            and not (logits.is_nested or labels.is_nested)
            and logits.ndim == 2
            and logits.shape[1] > 1
            and labels.shape == logits.shape[:1]
            and logits.is_floating_point()
            and logits.itemsize > 1
            and labels.dtype == torch.int64
            and is_addressable(logits)
            and is_addressable(labels)
        )

    def _chunk(self, role: str | None, settings: Data) -> Chunk:
        if role and hasattr(frame := getattr(self, role), "columns"):
            frames.require_one_order(role, frame, self.labels)
            data = (
                frames.index_of(frame)
                | frames.columns_of(self.data)
                | frames.class_columns(role, frame, settings)
            )
            return self._replace(data=data, **{role: None})._chunk(None, settings)
        outcomes = {settings.label: self.labels, settings.correct: self.correct}
        columns, shape = {}, None
        if role:
            has_members = settings.members is True
            columns[role], shape = _predictions(
                role, getattr(self, role), self.class_dim, has_members
            )
        is_nested = shape is not None and len(shape) > 1
        given = {
            name: frames.only_column(name, one) for name, one in outcomes.items() if one is not None
        }
        passed = frames.columns_of(self.data) | given
        others = {name: _as_array(name, passed[name], is_nested) for name in passed if name != role}
        if settings.multilabel and len(_shape(others.get(settings.label, pa.scalar(0)))) > 1:
            given.pop(settings.label, None)
            class_dim = -1 if self.class_dim is None else self.class_dim
            labels = torch.as_tensor(others.pop(settings.label)).movedim(class_dim, -1)
            if shape and tuple(labels.shape[:-1]) != shape:
                raise self._misshapen(role, settings.label, tuple(labels.shape[:-1]), shape)
            columns[settings.label] = as_arrow(labels.flatten(end_dim=-2))
        sizes = {role: shape[0]} if shape else {}
        sizes |= {name: _shape(values)[0] for name, values in others.items() if _shape(values)}
        shape = shape or (max(sizes.values(), default=0),)
        for name in given:
            own = _shape(others[name])
            if own != shape and (is_nested or len(own) > 1):
                may_be_one_hot = name == settings.label and not settings.classes
                others[name] = self._reshaped(name, others[name], shape, may_be_one_hot)
                sizes[name] = shape[0]
        if not is_nested and len(set(sizes.values())) > 1:
            listed = listing(f"{name}: {size}" for name, size in sizes.items())
            way_out = _ROWS_FIRST if settings.members is True else "Align them."
            raise InputError(f"The inputs differ in their number of rows ({listed}). {way_out}")
        columns |= {name: _for_each_row(name, values, shape) for name, values in others.items()}
        return Chunk(columns, [shape], role, is_nested)

    def _reshaped(self, name: str, labels: Any, due: Shape, may_be_one_hot: bool) -> Any:
        """Reshape labels that differ by a dimension of size 1, or are one-hot."""
        own, predictions = _shape(labels), getattr(self, self.role or "logits")
        if own and [size for size in own if size != 1] == [size for size in due if size != 1]:
            if isinstance(labels, np.ndarray):
                return _as_arrow(labels.ravel())
            return labels if isinstance(labels, pa.Array) else labels.reshape(due)
        has_classes = own == tuple(getattr(predictions, "shape", (*due, *own[-1:])))
        if not (has_classes and may_be_one_hot) or self.class_dim is None:
            raise self._misshapen(self.role, name, own, due)
        numbers = labels if isinstance(labels, torch.Tensor) else torch.tensor(labels.astype(float))
        hot = numbers.movedim(self.class_dim, -1)
        is_bad = (((hot == 1).sum(-1) != 1) | ((hot != 0).sum(-1) != 1)).cpu()
        if is_bad.any():
            place = is_bad.nonzero()[0].tolist()
            hint = "If each value is a binary score with a label of its own, pass class_dim=None."
            raise InputError(f"{name}, at {place}: {NOT_ONE_HOT} {hint}")
        return (hot == 1).byte().argmax(-1)

    def _misshapen(self, role: str | None, name: str, own: Shape, due: Shape) -> InputError:
        whole = tuple(getattr(getattr(self, role or "data"), "shape", due))
        fitting = [dim for dim in range(len(whole)) if (*whole[:dim], *whole[dim + 1 :]) == own]
        way_out = "Give one for each prediction."
        if role in ("logits", "probs") and fitting:
            dim = fitting[0]
            way_out = f"If the classes are along dimension {dim}, pass class_dim={dim}."
        if role in ("logits", "probs") and len(whole) == 3 and own in (whole[:1], whole[1:2]):
            way_out += " Or for an ensemble's members, set data.members=true."
            way_out += f" {_ROWS_FIRST}" if own != whole[:1] else ""
        demand = f"{role or 'data'} of the shape {list(whole)} need {list(due)}"
        return InputError(f"{name} has the shape {list(own)}, but {demand}. {way_out}")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, TypeError, ValueError, KeyError, OverflowError) as error:
        reason = textwrap.shorten(str(error), 300)  # Arrow quotes whole tensors
        raise InputError(f"Cannot read the data as columns of a table: {reason}") from None


def _with_extracted(chunk: Chunk, config: Config) -> Chunk:
    nested, data = {}, config.data
    of_lists = data.top_logprobs, data.token_logprobs, data.answers
    for name, column in chunk.columns.items():
        if isinstance(column, pa.Array):
            kind = types.plain(column.type)
            holds_json = kind == pa.string() and ColumnUses.by(config).has_paths_into(name)
            if kind.num_fields or holds_json or name in of_lists:
                nested[name] = column
    if not nested:
        return chunk
    vectors = [name for name in nested if types.is_vector(chunk.type_of(name))]
    lengths = {n: pc.list_value_length(getattr(nested[n], "storage", nested[n])) for n in vectors}
    singles = [name for name in vectors if pc.max(lengths[name]).as_py() == 1]
    stored, columns = {name: chunk.type_of(name) for name in chunk.columns}, dict(chunk.columns)
    uses = ColumnUses.by(config)
    found = extractions(stored, uses, singles, lambda name: nested[name][:SAMPLE_ROWS])
    for name, extracted in found.items():
        try:
            columns[name] = extracted.of(as_arrow(chunk.columns[extracted.stored]))
        except ShapeError as fault:
            raise in_row("<memory>", name, *fault.args) from None
    return dataclasses.replace(chunk, columns=columns)


def _predictions(
    role: str, values: Any, class_dim: int | None, has_members: bool
) -> tuple[Tensor | pa.Array, Shape]:
    """The predictions flattened to rows, and their shape without the classes and the members."""
    if isinstance(values, Mapping):  # as a model of transformers gives
        raise InputError(f"{role} is a mapping of {listing(values)}. Pass the array in it.")
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        dtype = f"f{min(values.itemsize, 8)}" if values.dtype.kind == "f" else "f8"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            values = torch.from_numpy(np.require(values, dtype, "C"))
    values = _as_array(role, values, False)
    shape = _shape(values)
    if not shape:
        raise InputError(f"{role} is a single value. Give one for each row.")
    if not isinstance(values, torch.Tensor):
        if class_dim not in (-1, 1):
            raise InputError(f"class_dim={class_dim} needs {role} as a tensor or a numpy array.")
        return _as_arrow(values), shape[:1]
    if values.dtype == torch.bool:
        raise InputError(f"{role} holds true and false. Pass the model's scores.")
    values = values if values.is_floating_point() else values.double()
    has_members = has_members and len(shape) > 1
    if has_members and (class_dim is None or len(shape) == 2):
        return values.flatten(end_dim=-2), shape[:-1]
    if class_dim is None or role == "confidence" or len(shape) == 1:
        return values.reshape(-1), shape
    if not isinstance(class_dim, int) or not -len(shape) <= class_dim < len(shape):
        raise InputError(f"class_dim={class_dim!r} is no dimension of the shape {list(shape)}.")
    if has_members:
        values = members_last(values, class_dim)
        return values.flatten(end_dim=-3), tuple(values.shape[:-2])
    if class_dim != -1:
        values = values.movedim(class_dim, -1)
    rows = values.reshape(-1) if values.shape[-1] == 1 else as_rows(values)
    return rows, tuple(values.shape[:-1])


def members_last(values: Tensor, class_dim: int) -> Tensor:
    """Move an ensemble's axes of members and of classes to the end."""
    if values.ndim == 3:
        return values.movedim(class_dim, -1)
    if class_dim % values.ndim < 2:
        raise InputError(
            f"class_dim={class_dim} leaves no axis for the members in the shape "
            f"{list(values.shape)}. Put them just before the classes, as in [rows, members, "
            "classes, height, width] with class_dim=2."
        )
    return values.movedim((class_dim - 1, class_dim), (-2, -1))


def _as_array(name: str, values: Any, is_nested: bool) -> Any:
    """Convert to a tensor, an Arrow array or scalar, or a numpy array of several dimensions."""
    if isinstance(values, torch.Tensor):
        return addressable(name, values)
    if isinstance(values, _SCALARS):
        return values if isinstance(values, pa.Scalar) else pa.scalar(values)
    if is_nested and isinstance(values, list) and values and isinstance(values[0], list):
        values = np.array(values, object)
    if isinstance(values, np.ndarray) and values.ndim != 1:
        return values if values.ndim else pa.scalar(values[()])
    if isinstance(values, Mapping) or not hasattr(values, "__iter__"):
        return pa.scalar(values)
    return _as_arrow(values)


def _as_arrow(values: Any) -> pa.Array:
    if isinstance(values, pl.Series):
        values = values.to_arrow()
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def _shape(values: Any) -> Shape:
    if isinstance(values, pa.Scalar):
        return ()
    return (len(values),) if isinstance(values, pa.Array) else tuple(values.shape)


def _for_each_row(name: str, values: Any, shape: Shape) -> Tensor | pa.Array:
    """Broadcast a value for the batch, for each sequence or for each token to every row."""
    own, rows = _shape(values), math.prod(shape)
    if own == (rows,):
        return values
    if isinstance(values, pa.Scalar):
        return pa.repeat(values, rows)
    if len(shape) == 1 and len(own) in (2, 3) and own[0] == rows and max(own[1:]) > 1:  # as logits
        return as_arrow(values if isinstance(values, torch.Tensor) else torch.tensor(values))
    padded = (*own, *[1] * (len(shape) - len(own)))
    spreads = len(own) <= len(shape) and all(size in (1, shape[d]) for d, size in enumerate(own))
    if not spreads or (len(own) == 1 and own != shape[:1]):
        demand = f"{list(shape[:1])} for each sequence, or {list(shape)}" if shape[1:] else [rows]
        raise InputError(f"{name} has the shape {list(own)}. Give a single value, or {demand}.")
    if isinstance(values, torch.Tensor):
        return values.reshape(padded).expand(shape).reshape(-1)
    places = np.broadcast_to(np.arange(math.prod(own)).reshape(padded), shape).ravel()
    return _as_arrow(values.ravel() if isinstance(values, np.ndarray) else values).take(places)
