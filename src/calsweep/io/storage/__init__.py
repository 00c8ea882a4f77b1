"""Files and folders behind one interface, whether they are local or in an object store."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import parse_qsl, quote, unquote

from calsweep.core.errors import InputError, listing
from calsweep.io.storage.location import Location

Item = TypeVar("Item")
Result = TypeVar("Result")

WAITING_THREADS = 16
# A secret may hold a slash, and a glob a question mark, so urllib would split these wrongly.
_URI = re.compile(
    r"\w+://((?P<user>[^/:@?]*)(:(?P<secret>.*))?@)?"
    r"(?P<path>[\w.-]+(/.*?)?)(?P<query>\?[\w-]+=.*)?",
    re.DOTALL,
)
# Those of pyarrow's options that hold no secret, as the query is kept in the results.
_OPTIONS = {
    "s3": ("region", "endpoint_override", "scheme", "tls_ca_file_path", "tls_ca_dir_path"),
    "gs": ("endpoint_override", "scheme", "project_id", "retry_limit_seconds"),
}


def is_uri(typed: str) -> bool:
    return bool(re.match(r"\w+://", typed))


def locate(typed: str | os.PathLike[str]) -> Location:
    """What a path or a URI names. Nothing is opened yet."""
    text = os.fspath(typed)
    if text.startswith("file:///"):
        return Location(unquote(text.removeprefix("file://")))
    if is_uri(text):
        return _parse_uri(text)
    return Location(text if os.path.exists(text) else os.path.expanduser(text))


def logins_of(text: str) -> tuple[str, ...]:
    """Give a URI's credentials, up to the @: as typed, and as quoted. Other text has none."""
    match = _URI.fullmatch(text)
    if not match or match["secret"] is None:
        return ()
    return f"{match['user']}:{match['secret']}@", _quoted_login(match)


def _quoted_login(match: re.Match[str]) -> str:
    parts = (part for part in match.group("user", "secret") if part is not None)
    login = ":".join(quote(unquote(part), safe="") for part in parts)
    return login and f"{login}@"


def _parse_uri(uri: str) -> Location:
    """Parse a store's URI. Errors never quote it, as a malformed one cannot be redacted."""
    scheme = uri.partition("://")[0]
    options = _OPTIONS.get("gs" if scheme == "gcs" else scheme)
    if options is None:
        way_out = "Give a local path, or an s3:// or gs:// URI."
        raise InputError(f"{scheme}:// is not supported. {way_out}")
    match = _URI.fullmatch(uri)
    if not match or {"/", "@"} <= set(match["secret"] or ""):
        way_out = f"Write {scheme}://bucket/key, and set credentials in the environment."
        raise InputError(f"Cannot read this {scheme}:// URI. {way_out}")
    query = match["query"] or ""
    for name, value in parse_qsl(query[1:], keep_blank_values=True):
        if name not in options or "@" in value:
            raise InputError(
                f"{scheme}://{match['path']}: a URI takes only the options {listing(options)}, "
                "and no secret in them. Set credentials in the environment."
            )
    return Location(match["path"].rstrip("/"), scheme, query, _quoted_login(match))


def parallel_map(
    work: Callable[[Item], Result], items: Iterable[Item], is_remote: bool
) -> list[Result]:
    """Map `work` over items, in threads if they are remote, and so mostly wait."""
    if not is_remote:
        return list(map(work, items))
    with ThreadPoolExecutor(WAITING_THREADS) as pool:
        return list(pool.map(work, items))
