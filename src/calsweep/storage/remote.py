"""Objects in S3 and Google Cloud Storage, through pyarrow.fs."""

import contextlib
import dataclasses
import functools
import os
import re
from typing import ClassVar, Self
from urllib.parse import parse_qsl, quote, unquote

import pyarrow as pa
from pyarrow import fs

from calsweep.errors import InputError, listing
from calsweep.storage.location import Info, Location

# A secret may hold a slash, and a glob a question mark, so urllib would split these wrongly.
_URI = re.compile(
    r"(?P<scheme>\w+)://((?P<user>[^/:@?]*)(:(?P<secret>.*))?@)?"
    r"(?P<path>(?P<bucket>[\w.-]+)(/.*?)?)(?P<query>\?[\w-]+=.*)?",
    re.DOTALL,
)
# Those of pyarrow's options that hold no secret, as the query is kept in the results.
_OPTIONS = {
    "s3": ("region", "endpoint_override", "scheme", "tls_ca_file_path", "tls_ca_dir_path"),
    "gs": ("endpoint_override", "scheme", "project_id", "retry_limit_seconds"),
}
_GCS_PATIENCE = "retry_limit_seconds=60"  # by itself it keeps trying for a quarter of an hour
_STORE_FAULT = re.compile(r"AWS Error|google::cloud")


@dataclasses.dataclass(frozen=True)
class RemoteLocation(Location):
    is_remote: ClassVar[bool] = True
    scheme: str
    path: str  # bucket/key, taken as typed, with no percent-decoding
    query: str
    login: str = dataclasses.field(repr=False)  # empty, or up to and with the @

    @classmethod
    def parse(cls, uri: str) -> Self:
        """No message here quotes the URI, as one that is not understood cannot be censored."""
        scheme = uri.partition("://")[0]
        if (options := _OPTIONS.get({"gcs": "gs"}.get(scheme, scheme))) is None:
            raise InputError(
                f"{scheme}:// is not supported. Give a local path, or an s3:// or gs:// URI."
            )
        found = _URI.fullmatch(uri)
        if not found or {"/", "@"} <= set(found["secret"] or ""):
            raise InputError(
                f"Cannot read this {scheme}:// URI. Write {scheme}://bucket/key, and set "
                "credentials in the environment."
            )
        query = found["query"] or ""
        for name, value in parse_qsl(query[1:], keep_blank_values=True):
            if name not in options or "@" in value:
                raise InputError(
                    f"{scheme}://{found['path']}: a URI takes only the options {listing(options)}, "
                    "and no secret in them. Set credentials in the environment."
                )
        parts = (part for part in found.group("user", "secret") if part is not None)
        login = ":".join(quote(unquote(part), safe="") for part in parts)
        return cls(scheme, found["path"].rstrip("/"), query, login and f"{login}@")

    @property
    def has_secret(self) -> bool:
        return self.login not in ("", "anonymous@")

    def __str__(self) -> str:
        return (dataclasses.replace(self, login="") if self.has_secret else self).typed

    def __truediv__(self, relative: str) -> Self:
        return self.at(f"{self.path}/{relative}")

    def beside(self, name: str) -> Self:
        return self.at(f"{self.path.rpartition('/')[0]}/{name}")

    def at(self, path: str) -> Self:
        return dataclasses.replace(self, path=path)

    @property
    def typed(self) -> str:
        return f"{self.scheme}://{self.login}{self.path}{self.query}"

    @property
    def absolute(self) -> str:
        endpoint = dict(parse_qsl(self.query[1:])).get("endpoint_override", "")
        return f"{'s3' if self.scheme == 's3' else 'gs'}:{endpoint}//{self.path}"

    @property
    def _store(self) -> fs.FileSystem:
        bucket, query = self.path.partition("/")[0], self.query
        if self.scheme != "s3" and "retry_limit_seconds" not in query:
            query += ("&" if query else "?") + _GCS_PATIENCE
        settings = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")))
        try:
            return _connect(f"{self.scheme}://{self.login}{bucket}{query}", frozenset(settings))
        except pa.ArrowException as error:
            raise InputError(f"{self}: {error}") from None

    def info(self) -> Info | None:
        found = self._store.get_file_info(self.path)
        return None if found.type == fs.FileType.NotFound else _as_info(found)

    def entries(self) -> dict[str, Info]:
        found = self._store.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {each.base_name: _as_info(each) for each in found}

    def open(self) -> pa.NativeFile:
        return self._store.open_input_file(self.path)

    def read(self) -> bytes:
        with self._store.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def create(self) -> pa.NativeFile:
        return self._store.open_output_stream(self.path, compression=None)

    def write(self, content: bytes) -> None:
        with self.create() as stream:
            stream.write(content)

    def publish(self, target: Self) -> None:
        self._store.copy_file(self.path, target.path)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._store.delete_file(self.path)

    def remove_tree(self) -> None:
        self._store.delete_dir(self.path)


def is_store_fault(error: Exception) -> bool:
    """pyarrow raises OSError alike for a damaged file and for a store that does not answer."""
    return bool(_STORE_FAULT.search(str(error)))


@functools.lru_cache(maxsize=16)
def _connect(uri: str, _environment: frozenset[tuple[str, str]]) -> fs.FileSystem:
    """Kept, with its connections, for as long as the settings that it was made from."""
    return fs.FileSystem.from_uri(uri)[0]


def _as_info(found: fs.FileInfo) -> Info:
    return Info(found.type == fs.FileType.Directory, found.size or 0, found.mtime_ns or 0)
