"""Seals, by which a command knows its own unchanged output, and so what it may replace.

A seal names the command, and has the length and the hash of the bytes before it. It lies near the
file's end: in a Parquet file's metadata, a comment, or the last field of a JSON object.
"""

import hashlib
import io
import re
from typing import Any

import pyarrow as pa

from calsweep.io.storage.location import Location

SEAL_KEY = "calsweep.seal"
_SEAL = re.compile(rb"calsweep (\w+) wrote (\d{1,18}) bytes, sha256 ([0-9a-f]{64})")
_TAIL_BYTES = 16 << 20
_TEXT_ENDINGS = b" -->\n", b'"\n}\n'


class SealingStream(io.RawIOBase):
    """Passes bytes on to a stream, and hashes them."""

    def __init__(self, stream: pa.NativeFile, command: str) -> None:
        self._stream, self._command, self._hash, self._size = stream, command, hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._hash.update(content)
        self._size += len(content)
        return int(self._stream.write(content))

    def seal(self) -> str:
        """The seal of what has been written so far."""
        return _seal(self._command, self._size, self._hash.hexdigest())


def sealed_text(text: str, command: str, is_json: bool) -> bytes:
    """A JSON object, or HTML, XML or Markdown, with its seal."""
    content = (text.removesuffix("\n}\n") if is_json else text).encode()
    seal = _seal(command, len(content), hashlib.sha256(content).hexdigest())
    return content + (f',\n "seal": "{seal}"\n}}\n' if is_json else f"<!-- {seal} -->\n").encode()


def is_sealed_by(file: Location, command: str) -> bool:
    """Whether this command wrote the file, and nothing has changed it since."""
    with file.open() as stream:
        size = min(stream.size(), _TAIL_BYTES)
        tail = stream.read_at(size, stream.size() - size)
        seals = list(_SEAL.finditer(tail))
        if not seals or seals[-1][1].decode() != command:
            return False
        seal = seals[-1]
        if not (tail.endswith(b"PAR1") or tail[seal.end() :] in _TEXT_ENDINGS):
            return False
    return file.digest(int(seal[2])) == seal[3].decode()


def _seal(command: str, size: int, digest: str) -> str:
    return f"calsweep {command} wrote {size} bytes, sha256 {digest}"
