"""Responses of OpenAI's API, or of a server in its form, joined to a file of labels."""

import collections
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from calsweep.config.compose import compose_one
from calsweep.core.errors import InputError, counted, listing
from calsweep.harness.importers.answers import Answer, LabelSet, Reply, choices_in
from calsweep.harness.importers.runs import Imported, find_logs, write_rows
from calsweep.io import storage
from calsweep.io.read.columns import encode, spelled
from calsweep.io.read.files import FileSource
from calsweep.io.read.formats import reading, suffix_of
from calsweep.io.read.formats.format import unpacked
from calsweep.io.read.tokens import TOKEN_LISTS
from calsweep.io.storage.table_file import GROUP_BYTES, Output

_IDS = "custom_id", "id"
_OURS = "model", "id", "label", "top_logprobs", "answer", "reply", "unanswered"
_SETTINGS = {"data.top_logprobs": "top_logprobs", "data.by": ["model"], "data.id": ["id"]}
_NOT_BLANK = re.compile(r"\S")

# Warnings, each followed by a count and a list of ids.
_FAILED = "Counted as unanswered, as the request failed"
_NO_LOGPROBS = "Counted as unanswered, as the reply has no logprobs, like a refusal or an empty one"
_IN_THOUGHT = "Counted as unanswered, as the reply was cut off in its reasoning"
_NO_LABEL = "Not scored, as the id has no label"
_NO_RESPONSE = "Counted as unanswered, as the label has no response"
_NO_OPTION = "Counted as wrong, as the reply is no label and names no single one"
_AMONG_WORDS = "Read out of a longer reply, which the columns answer and reply show"
_NO_OTHERS = "Scored by the sampled token alone, as top_logprobs lists no others"
_SAMPLED = "Scored by the likeliest token, which is not the one that was sampled"
_TWICE = "Answered more than once by one model, and scored each time within one unit"


# The model, the id, the likeliest tokens, the answer and the whole reply.
Row = tuple[str, str, list[tuple[str, float]], str, str]


class Response(NamedTuple):
    ids: list[str]  # candidates for its id, the likeliest first
    model: str
    replies: list[Reply] | None  # None if it failed


def import_openai(source: str, labels: str, out: Output) -> Imported:
    """Join the responses under `source` to the table of `labels` by id, and write one file."""
    known, warnings = _read_labels(labels)
    of_labels = Path(labels).expanduser().resolve()
    found = find_logs(source, _is_json, "an API's responses")
    files = [file for file in found if file.resolve() != of_labels]
    target = out.parquet_file([str(of_labels), *(str(file.resolve()) for file in files)])
    places = {name: place for place, name in enumerate(known["id"])}
    options = LabelSet(known["label"])
    spellings = {one: options.spelling(one) for one in known["label"].unique().sort()}
    if respelled := {one: usual for one, usual in spellings.items() if one != usual}:
        known = known.with_columns(pl.col("label").replace(respelled))
        variants = listing(respelled, 10)
        warnings.append(f"Labels that differ only in letter case are one: {variants}.")
    remarks: dict[str, dict[str, None]] = collections.defaultdict(dict)
    answers: list[tuple[str, str, Answer]] = []
    replied: collections.Counter[tuple[str, str]] = collections.Counter()  # by model and id
    seen: dict[str, set[str]] = collections.defaultdict(set)  # by id: the models that responded
    for response in _responses(files, warnings):
        name = next((name for name in response.ids if name in places), response.ids[0])
        seen[name].add(response.model)
        if response.replies is None or name not in places:
            remarks[_FAILED if response.replies is None else _NO_LABEL][name] = None
            continue
        replied[response.model, name] += len(response.replies)
        for reply, is_cut_off in response.replies:
            if not reply:
                remarks[_NO_LOGPROBS][name] = None
            elif answer := options.find(reply, is_cut_off):
                answers.append((response.model, name, answer))
            else:
                remarks[_IN_THOUGHT][name] = None
    remarks[_NO_RESPONSE] = dict.fromkeys(name for name in places if name not in seen)

    rows = list(_scored(answers, options, remarks))
    scored = collections.Counter((model, name) for model, name, *_ in rows)
    remarks[_TWICE] = dict.fromkeys(name for (_, name), count in scored.items() if count > 1)
    answering = sorted({model for model, _ in replied})
    if len(answering) == 1:  # a request that was sent again
        retried = {name for _, name in scored}
        remarks[_FAILED] = dict.fromkeys(name for name in remarks[_FAILED] if name not in retried)
    else:
        for model in answering:
            lacking = (name for name in places if name in seen and model not in seen[name])
            remarks[f"{_NO_RESPONSE}, from {model}"] = dict.fromkeys(lacking)
    for remark, names in remarks.items():
        if names:
            warnings.append(f"{remark}: {counted(len(names), 'id')}, {listing(names, 10)}.")
    if not rows:
        hint = " Ask with logprobs=true and top_logprobs=20." if remarks[_NO_LOGPROBS] else ""
        raise InputError(f"There is nothing to import. {' '.join(warnings)}{hint}")

    due = itertools.product(answering, places)
    unanswered = [pair for pair in due for _ in range(max(1, replied[pair]) - scored[pair])]
    table = _table(known, places, rows, unanswered)
    written = write_rows(target, table, _SETTINGS)
    return Imported([*_accuracies(table), written], warnings)


def _table(
    known: pl.DataFrame,
    places: Mapping[str, int],
    scored: Sequence[Row],
    unanswered: Sequence[tuple[str, str]],
) -> pa.Table:
    """A row for each reply, and one for each question that a model left without any."""
    rows = [*scored, *((model, name, None, None, None) for model, name in unanswered)]
    models, names, lists, said, replies = zip(*rows, strict=True)
    table = known[[places[name] for name in names]].to_arrow().add_column(0, "model", [models])
    table = table.add_column(3, "top_logprobs", pa.array(lists, TOKEN_LISTS))
    table = table.append_column("answer", [said]).append_column("reply", [replies])
    if unanswered:
        table = table.append_column("unanswered", [[tokens is None for tokens in lists]])
    return table


def _scored(
    answers: list[tuple[str, str, Answer]],
    options: LabelSet,
    remarks: Mapping[str, dict[str, None]],
) -> Iterator[Row]:
    for model, name, answer in answers:
        tokens = options.merged(answer)
        if not tokens:
            remarks[_NO_LOGPROBS][name] = None
            continue
        if not options.is_same(tokens[0][0], answer.text):
            remarks[_SAMPLED][name] = None
        elif not answer.is_option:
            remarks[_NO_OPTION][name] = None
        elif answer.is_among_words:
            remarks[_AMONG_WORDS][name] = None
        if not answer.positions[0].top:
            remarks[_NO_OTHERS][name] = None
        yield model, name, tokens, answer.text, answer.reply


def _accuracies(table: pa.Table) -> Iterator[str]:
    is_right = pl.col("top_logprobs").list.first().struct.field("token") == pl.col("label")
    by_model = pl.DataFrame(table.select(_OURS[:4])).group_by("model", maintain_order=True)
    for model, rows, accuracy in by_model.agg(pl.len(), is_right.fill_null(False).mean()).rows():
        yield f"{model}: {counted(rows, 'row')}, accuracy {accuracy:.6g}."


def _read_labels(path: str) -> tuple[pl.DataFrame, list[str]]:
    """Read the labels, with `id` and `label` as text and first, and return any warnings too."""
    config = compose_one([f"data.id=[{','.join(_IDS)}]"])
    source = FileSource(path, config, all_columns=True)
    key = next((name for name in _IDS if name in source.names), None)
    if key is None or "label" not in source.names:
        raise InputError(
            f"{source.name}: the labels need the columns 'custom_id' or 'id', and 'label'. The "
            f"columns are {listing(source.names)}. Rename them."
        )
    for name in key, "label":
        source.require_plain(name, "--labels")
    others = [name for name in source.stored_names if name not in (key, "label")]
    table = pa.concat_tables(source.tables(others, [key, "label"], GROUP_BYTES))
    columns = {"id": _as_text(table[key]), "label": _as_text(table["label"])}
    columns |= {f"labels_{name}" if name in _OURS else name: table[name] for name in others}
    frame = pl.DataFrame(pa.table(columns)).with_columns(pl.col("id", "label").str.strip_chars())
    frame = frame.filter(pl.col("label") != "", pl.col("id").is_not_null())
    if frame.is_empty():
        raise InputError(f"{source.name}: no row has both an id and a label.")
    lists = frame["label"].filter(frame["label"].str.contains(r"^\[.*\]$"))
    if len(lists):
        raise InputError(f"{source.name}: the label {lists[0]} is a list. Give each id one answer.")
    frame = frame.unique(["id", "label"], keep="first", maintain_order=True)
    twice = frame.filter(pl.col("id").is_duplicated())
    if len(twice):
        raise InputError(
            f"{source.name}: these ids have more than one label: "
            f"{listing(twice['id'].unique(maintain_order=True), 10)}. Give each request its own id."
        )
    return frame, list(source.warnings)


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    codes, values = encode(column.combine_chunks())
    return spelled(values).take(codes)


def _is_json(path: Path) -> bool:
    return suffix_of(path.name) in (".json", ".jsonl", ".ndjson")


def _responses(files: list[Path], warnings: list[str]) -> Iterator[Response]:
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
    named = (layer.get(key) for key in _IDS for layer in layers)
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
