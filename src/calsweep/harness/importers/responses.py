"""Read the responses of OpenAI's API, or of a server in its form, from the files that hold them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from calsweep.core.errors import InputError, counted
from calsweep.harness.importers.answers import Reply, choices_in
from calsweep.io import storage
from calsweep.io.read.formats import reading, suffix_of
from calsweep.io.read.formats.format import unpacked

IDS = "custom_id", "id"
_NOT_BLANK = re.compile(r"\S")


class Response(NamedTuple):
    ids: list[str]  # candidates for its id, the likeliest first
    model: str
    replies: list[Reply] | None  # None if it failed


def is_json(path: Path) -> bool:
    return suffix_of(path.name) in (".json", ".jsonl", ".ndjson")


def responses_in(files: list[Path], warnings: list[str]) -> Iterator[Response]:
    for file in files:
        records, strays = list(_records(file)), 0
        for line, record in records:
            try:
                response = _response(record, file.stem if len(records) == 1 else None, line)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                complaint = f"this response is not in OpenAI's form ({error!r})."
                raise InputError(f"{file}, line {line}: {complaint} Fix or remove it.") from None
            if response:
                yield response
            else:
                strays += 1
        if strays:
            warnings.append(
                f"{file}: skipped {strays:,} of {counted(len(records), 'record')}, which hold no "
                "response. Requests and the chunks of a stream are none."
            )


def _records(file: Path) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, each with its line. An array stands for its items."""
    location = storage.locate(str(file))
    with reading(location, "JSON"), unpacked(location) as stream:
        content = stream.read()
        text = content.decode(json.detect_encoding(content))
    decoder = json.JSONDecoder()
    at, end, line = 0, 0, 1
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", at, found.start())
        at = found.start()
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too deep or long")
            raise InputError(
                f"{file}, line {line}: this is not JSON ({reason}). It may be cut off."
            ) from None
        items = value if isinstance(value, list) else [value]
        yield from ((line, item) for item in items)


def _response(record: Any, file_name: str | None, line: int) -> Response | None:
    """Read a Batch's line, the `response` in it, or the `body` in that. None if it is none."""
    if not isinstance(record, dict):
        return None
    layers = [record]
    for key in "response", "body":
        if isinstance(layers[-1].get(key), dict):
            layers.append(layers[-1][key])
    body = layers[-1]
    named = (layer.get(key) for key in IDS for layer in layers)
    ids = [str(name).strip() for name in (*named, file_name) if name is not None]
    ids = ids or [f"line {line}"]
    model = str(body.get("model") or "model")
    if any(map(_has_failed, layers)) or record.get("response", True) is None:
        return Response(ids, model, None)
    if not body.keys() & {"choices", "output"} or body.get("object") == "chat.completion.chunk":
        return None
    return Response(ids, model, choices_in(body))


def _has_failed(layer: Mapping[str, Any]) -> bool:
    is_error = layer.get("error") or layer.get("object") == "error"
    is_undone = layer.get("status") in ("failed", "cancelled", "queued", "in_progress")
    return bool(is_error or is_undone or (layer.get("status_code") or 200) != 200)
