"""What ranks exchange, as JSON and plain arrays. Reading it calls no code that it could name.

A value is a JSON scalar, or a list of a tag and its members. Of objects, only calsweep's own can be
sent, and they arrive as their attributes alone.
"""

from __future__ import annotations

import datetime
import enum
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core.errors import InputError, JobError, TooEarlyError
from calsweep.core.lazy import torch

ALSO_SENT: set[type] = set()  # classes from outside calsweep, such as the settings of a study

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ERRORS = TooEarlyError, InputError, JobError
_ALIGNMENT, _LENGTH_BYTES = 64, 8
_LOGIN = re.compile("\0login (\\d+)\0")


def encode(value: Any, logins: Sequence[str] = ()) -> list[Any]:
    """Give the buffers that make up a message. Each of `logins` is sent as its number alone."""
    encoder = _Encoder(logins)
    text = json.dumps(encoder.node(value), separators=(",", ":")).encode()
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return [head, bytes(-len(head) % _ALIGNMENT), *encoder.buffers]


def decode(message: bytearray, logins: Sequence[str] = ()) -> Any:
    """Undo `encode`, with this rank's own `logins`. Arrays share the message's memory."""
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
    decoder = _Decoder(memoryview(message)[end + -end % _ALIGNMENT :], logins)
    return decoder.value(json.loads(message[_LENGTH_BYTES:end]))


class _Encoder:
    def __init__(self, logins: Sequence[str]) -> None:
        self.buffers: list[Any] = []
        self._size = 0
        self._logins = sorted(enumerate(logins), key=lambda entry: -len(entry[1]))
        self._sent: dict[int, tuple[int, Any]] = {}  # by id. Kept alive, so that no id recurs

    def node(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is str:
            for number, login in self._logins:
                value = value.replace(login, f"\0login {number}\0")
            return value
        if id(value) in self._sent:
            return ["again", self._sent[id(value)][0]]
        node = self._of_arrays(value) or self._of_python(value)
        self._sent[id(value)] = len(self._sent), value
        return node

    def _of_arrays(self, value: Any) -> list[Any] | None:
        match value:
            case np.ndarray() if not value.dtype.hasobject:
                content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
                return ["array", value.dtype.str, value.shape, self._buffer(content.data)]
            case np.generic():
                return ["number", self.node(np.asarray(value))]
            case torch.Tensor():
                content = value.cpu().contiguous().view(-1).view(torch.uint8).numpy()
                name = str(value.dtype).removeprefix("torch.")
                return ["tensor", name, value.shape, self._buffer(content.data)]
            case pa.Table():
                return ["table", self._buffer(as_stream(value))]
            case pl.DataFrame():
                return ["frame", self.node(value.to_arrow())]
            case pa.Array():
                return ["column", self.node(pa.table([value], [""]))]
            case pa.Scalar():
                return ["scalar", self.node(pa.repeat(value, 1))]
            case pa.Schema():
                return ["schema", self._buffer(value.serialize())]
            case pa.DataType():
                return ["type", self.node(pa.schema([("", value)]))]
        return None

    def _of_python(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self.node, value)]
        match value:
            case dict() if kind is dict:
                return ["dict", *([self.node(key), self.node(value[key])] for key in value)]
            case bytes():
                return ["bytes", self._buffer(value)]
            case range():
                return ["range", value.start, value.stop, value.step]
            case datetime.datetime():
                return ["time", value.isoformat()]
            case InputError() | JobError():
                number = next(at for at, one in enumerate(_ERRORS) if isinstance(value, one))
                return ["error", number, self.node(str(value))]
        if not _may_be_sent(kind):
            raise TypeError(f"{kind} cannot be sent to another rank")
        name = kind.__module__, kind.__qualname__
        if isinstance(value, enum.Enum):
            return ["member", name, value.name]
        if isinstance(value, tuple):
            return ["record", name, *map(self.node, value)]
        return ["object", name, self.node(dict(value.__getstate__() or {}))]

    def _buffer(self, content: Any) -> tuple[int, int]:
        start, size = self._size, len(content)
        self.buffers += content, bytes(-size % _ALIGNMENT)
        self._size += size + -size % _ALIGNMENT
        return start, start + size


class _Decoder:
    def __init__(self, buffers: memoryview, logins: Sequence[str]) -> None:
        self._buffers, self._logins = buffers, dict(enumerate(logins))
        self._received: list[Any] = []

    def value(self, node: Any) -> Any:
        if isinstance(node, str):
            return _LOGIN.sub(lambda login: self._logins.get(int(login[1]), ""), node)
        if not isinstance(node, list):
            return node
        if node[0] == "again":
            return self._received[node[1]]
        value = self._of_arrays(node)
        self._received.append(self._of_python(node) if value is None else value)
        return self._received[-1]

    def _of_arrays(self, node: list[Any]) -> Any:
        match node:
            case "array", dtype, shape, (start, stop):
                return np.frombuffer(self._buffers[start:stop], dtype).reshape(shape)
            case "number", array:
                return self.value(array)[()]
            case "tensor", dtype, shape, (start, stop):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                tensor.view(-1).view(torch.uint8).numpy()[:] = self._buffers[start:stop]
                return tensor
            case "table", (start, stop):
                table = pa.ipc.open_stream(self._buffers[start:stop]).read_all()
                table.validate()
                return table
            case "frame", table:
                return pl.DataFrame(self.value(table))
            case "column", table:
                return self.value(table)[0].combine_chunks()
            case "scalar", column:
                return self.value(column)[0]
            case "schema", (start, stop):
                return pa.ipc.read_schema(pa.py_buffer(self._buffers[start:stop]))
            case "type", schema:
                return self.value(schema)[0].type
        return None

    def _of_python(self, node: list[Any]) -> Any:
        match node:
            case "dict", *items:
                return {self.value(key): self.value(value) for key, value in items}
            case "bytes", (start, stop):
                return bytes(self._buffers[start:stop])
            case "range", start, stop, step:
                return range(start, stop, step)
            case "time", text:
                return datetime.datetime.fromisoformat(text)
            case "error", number, text:
                return _ERRORS[number](self.value(text))
            case "member", name, member:
                return _class_named(*name).__members__[member]
            case "record", name, *members:
                return tuple.__new__(_class_named(*name), map(self.value, members))
            case "object", name, state:
                value = object.__new__(_class_named(*name))
                vars(value).update(self.value(state))
                return value
        return _COLLECTIONS[node[0]](map(self.value, node[1:]))


def _may_be_sent(kind: type) -> bool:
    return kind.__module__.startswith("calsweep.") or kind in ALSO_SENT


def _class_named(module: str, name: str) -> Any:
    """Find a class among the modules that are loaded. None is imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and _may_be_sent(found)):
        raise JobError(f"Another rank has sent a {module}.{name}, which this one does not take.")
    return found


def as_stream(table: pa.Table) -> pa.Buffer:
    """Write a table as Arrow's IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
