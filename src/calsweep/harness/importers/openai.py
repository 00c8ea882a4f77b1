"""`calsweep import openai`: an API's responses, joined to a file of labels."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa

from calsweep.config.compose import compose_one
from calsweep.core.errors import InputError, counted, listing
from calsweep.harness.importers.answers import LabelSet
from calsweep.harness.importers.replies import COLUMNS, Remarks, Request, Row, rows_of
from calsweep.harness.importers.responses import IDS, is_json, responses_in
from calsweep.harness.importers.runs import Imported, find_logs, write_rows
from calsweep.io.read.columns import encode, spelled
from calsweep.io.read.files import FileSource
from calsweep.io.storage.table_file import GROUP_BYTES, Output

_OURS = "model", "id", "label", *COLUMNS, "unanswered"
_SETTINGS = {"data.by": ["model"], "data.id": ["id"]}

# Warnings, each followed by a count and a list of ids.
_FAILED = "Counted as unanswered, as the request failed"
_NO_LABEL = "Not scored, as the id has no label"
_NO_RESPONSE = "Counted as unanswered, as the label has no response"
_TWICE = "Answered more than once by one model, and scored each time within one unit"


def import_openai(source: str, labels: str, out: Output) -> Imported:
    """Join the responses under `source` to the table of `labels` by id, and write one file."""
    known, warnings = _read_labels(labels)
    of_labels = Path(labels).expanduser().resolve()
    found = find_logs(source, is_json, "an API's responses")
    files = [file for file in found if file.resolve() != of_labels]
    target = out.parquet_file([str(of_labels), *(str(file.resolve()) for file in files)])
    places = {name: place for place, name in enumerate(known["id"])}
    options = LabelSet(known["label"])
    spellings = {one: options.spelling(one) for one in known["label"].unique().sort()}
    if respelled := {one: usual for one, usual in spellings.items() if one != usual}:
        known = known.with_columns(pl.col("label").replace(respelled))
        variants = listing(respelled, 10)
        warnings.append(f"Labels that differ only in letter case are one: {variants}.")
    remarks: Remarks = collections.defaultdict(dict)
    requests: list[Request] = []
    seen: dict[str, set[str]] = collections.defaultdict(set)  # by id: the models that responded
    for response in responses_in(files, warnings):
        name = next((name for name in response.ids if name in places), response.ids[0])
        seen[name].add(response.model)
        if response.replies is None or name not in places:
            remarks[_FAILED if response.replies is None else _NO_LABEL][name] = None
        else:
            requests.append(Request(response.model, name, response.replies))
    remarks[_NO_RESPONSE] = dict.fromkeys(name for name in places if name not in seen)

    rows, settings, said = rows_of(requests, options, remarks)
    scored = collections.Counter(row[:2] for row in rows if row.answer is not None)
    remarks[_TWICE] = dict.fromkeys(name for (_, name), count in scored.items() if count > 1)
    answering = sorted({request.model for request in requests})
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
    if not scored:
        raise InputError(f"There is nothing to import. {' '.join(warnings)}")

    replied = {row[:2] for row in rows}
    rows += (Row(*pair) for pair in itertools.product(answering, places) if pair not in replied)
    table = _table(known, places, sorted(rows, key=lambda row: row.answer is None))
    written = write_rows(target, table, settings | _SETTINGS)
    return Imported([*said, *_accuracies(table, settings), written], warnings)


def _table(known: pl.DataFrame, places: Mapping[str, int], rows: Sequence[Row]) -> pa.Table:
    """Join the rows to their labels, leaving out the columns that none of them has."""
    table = known[[places[row.id] for row in rows]].to_arrow()
    table = table.add_column(0, "model", [[row.model for row in rows]])
    for name, kind in COLUMNS.items():
        values = pa.array([getattr(row, name) for row in rows], kind)
        if values.null_count < len(rows):
            table = table.append_column(name, values)
    if any(unanswered := [row.answer is None for row in rows]):
        table = table.append_column("unanswered", [unanswered])
    return table


def _accuracies(table: pa.Table, settings: Collection[str]) -> Iterator[str]:
    answer, column = pl.col("answer"), "answer"
    if "data.top_logprobs" in settings:
        answer, column = pl.col("top_logprobs").list.first().struct.field("token"), "top_logprobs"
    is_right = (answer == pl.col("label")).fill_null(False)
    frame = pl.DataFrame(table.select(["model", "label", column]))
    by_model = frame.group_by("model", maintain_order=True)
    for model, rows, accuracy in by_model.agg(pl.len(), is_right.mean()).rows():
        yield f"{model}: {counted(rows, 'row')}, accuracy {accuracy:.6g}."


def _read_labels(path: str) -> tuple[pl.DataFrame, list[str]]:
    """Read the labels, with `id` and `label` as text and first, and return any warnings too."""
    config = compose_one([f"data.id=[{','.join(IDS)}]"])
    source = FileSource(path, config, all_columns=True)
    key = next((name for name in IDS if name in source.names), None)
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
