"""Launchers of score.cu, temperature.cu and sketch.cu, which map rows to threads alike."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from calsweep.kernels.cuda.launch import Argument, blocks, launch, same_gpu
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.cuda.tables import (
    NO_DERIVATIVE_TABLES,
    NO_SCORE_TABLES,
    derivative_arguments,
    key_arguments,
    score_arguments,
)
from calsweep.kernels.interface import SKETCH_BETAS, SKETCH_WIDTH, check_labels
from calsweep.kernels.rows import (
    ORDERS,
    Derivatives,
    Predictions,
    RowKeys,
    Scores,
    check_betas,
    sum_slack,
    working_dtype,
)
from calsweep.kernels.tables import DerivativeTables, Layout, ScoreTables

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WINDOW_BYTES, _MOMENTS = 16, 6


class Mapping(NamedTuple):
    function: str  # in softmax.cuh
    lanes: int  # threads that share a row or a chunk


_BINARY, _NARROW = Mapping("binary_rows", 1), Mapping("narrow_rows", 1)
_TEAMS = [Mapping("team_rows", lanes) for lanes in (2, 4, 8, 16, 32)]
_CHUNKS, _MERGE = Mapping("row_chunks", 32), Mapping("merged_chunks", 32)
MAPPINGS = (_BINARY, _NARROW, *_TEAMS, _CHUNKS, _MERGE)


def _items(dtype: torch.dtype) -> int:
    """The most logits that a thread has. Fewer were slower on an H200, and more would spill."""
    return 16 if dtype == torch.float64 else 32


@functools.cache
def program_of(kernel: str, dtype: torch.dtype, mapping: Mapping) -> Program:
    stored, (function, lanes) = str(dtype).removeprefix("torch."), mapping
    return Program.of(
        f"{kernel}.cu", STORED=stored, MAPPING=function, TEAM_LANES=lanes, ITEMS=_items(dtype)
    )


@functools.cache
def sketch_program(dtype: torch.dtype) -> Program:
    macros = dict(program_of("sketch", dtype, _CHUNKS).macros)
    return Program.of("sketch.cu", **macros, NODES=len(SKETCH_BETAS))


def sum_scores(predictions: Predictions, keys: RowKeys, betas: Tensor, tables: ScoreTables) -> None:
    ending = *[None] * 6, *score_arguments(tables, betas.shape[1])
    _walk("score", predictions, keys, betas, tables.layout, ending)


def score(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
    (rows, *_), dtype = predictions.values.shape, working_dtype(predictions.values.dtype)
    empty = functools.partial(torch.empty, device=same_gpu(predictions.values, betas))
    confidence = empty((betas.shape[1], rows), dtype=torch.float64)
    nll, brier = (empty(confidence.shape, dtype=dtype) for _ in range(2))
    outcome, correct, invalid = (empty(rows, dtype=torch.bool) for _ in range(3))
    outputs = confidence, outcome, correct, nll, brier, invalid
    _walk("score", predictions, keys, betas, None, (*outputs, *NO_SCORE_TABLES))
    return Scores(*outputs)


def sum_derivatives(
    predictions: Predictions, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    ending = None, None, None, *derivative_arguments(tables, betas)
    _walk("temperature", predictions, keys, betas, tables.layout, ending)


def differentiate(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
    rows, device = len(predictions.values), same_gpu(predictions.values, betas)
    derivatives = Derivatives(
        torch.empty((betas.shape[1], ORDERS, rows), dtype=torch.float64, device=device),
        *(torch.empty(rows, dtype=torch.bool, device=device) for _ in range(2)),
    )
    _walk("temperature", predictions, keys, betas, None, (*derivatives, *NO_DERIVATIVE_TABLES))
    return derivatives


def sketch(logits: Tensor, labels: Tensor) -> Tensor:
    device = same_gpu(logits, labels)
    check_labels(logits, labels)
    logits = _as_stored(logits)
    (rows, classes), program, chunks = logits.shape, sketch_program(logits.dtype), _chunks(logits)
    shape, dtype = (rows, chunks, 2 + len(SKETCH_BETAS)), working_dtype(logits.dtype)
    scratch = torch.empty(shape, dtype=dtype, device=device)
    tops = torch.empty((rows, chunks), dtype=torch.int32, device=device)
    sketches = torch.empty((rows, SKETCH_WIDTH), dtype=torch.float32, device=device)
    shared = logits, labels.contiguous(), rows, classes, chunks, scratch, tops
    launch(program, "sketch_chunks", (blocks(rows * chunks, _CHUNKS.lanes),), *shared)
    launch(program, "merge_sketches", (blocks(rows, _MERGE.lanes),), *shared, sketches)
    return sketches


def _as_stored(logits: Tensor) -> Tensor:
    return (logits if logits.dtype in DTYPES else logits.float()).contiguous()


def _room(logits: Tensor) -> int:
    """A row that begins inside a 16-byte window takes up the start of that window too."""
    classes = logits.shape[1]
    aligned = logits.data_ptr() % _WINDOW_BYTES == classes * logits.itemsize % _WINDOW_BYTES == 0
    return classes if aligned else classes + _WINDOW_BYTES // logits.itemsize - 1


def _chunks(logits: Tensor) -> int:
    return -(-_room(logits) // (_CHUNKS.lanes * _items(logits.dtype)))


def _walk(
    kernel: str,
    predictions: Predictions,
    keys: RowKeys,
    betas: Tensor,
    layout: Layout | None,
    ending: Sequence[Argument],
) -> None:
    check_betas(predictions, keys, betas)
    values, are_probabilities, positive, has_classes, least_log, is_checked = predictions
    values = _as_stored(values[:, None] if values.ndim == 1 else values)
    (rows, width), count, items = values.shape, betas.shape[1], _items(values.dtype)
    reading = are_probabilities, positive, has_classes, is_checked, float(least_log)
    inputs = (
        *(values, width, *reading, sum_slack(values.dtype, width)),
        *(betas.double().contiguous(), count),
        *key_arguments(keys, rows, len(betas) // keys.fold_count, layout),
    )

    def start(mapping: Mapping, teams: int, *chunks: Argument) -> None:
        program, grid = program_of(kernel, values.dtype, mapping), (blocks(teams, mapping.lanes),)
        launch(program, kernel, grid, *inputs, *chunks, *ending)

    fitting = [mapping for mapping in _TEAMS if _room(values) <= mapping.lanes * items]
    if width <= items:
        fitting = [_BINARY if width == 1 else _NARROW]
    if fitting:
        rows_a_team = max(1, fitting[0].lanes // count)
        start(fitting[0], -(-rows // rows_a_team), 0, None, None, None)
        return
    chunks, dtype = _chunks(values), working_dtype(values.dtype)
    scratch = (
        torch.empty((rows, chunks), dtype=dtype, device=values.device),
        torch.empty((rows, chunks), dtype=torch.int32, device=values.device),
        torch.empty((rows, count, chunks, _MOMENTS), dtype=dtype, device=values.device),
    )
    if count > 1 or not (are_probabilities and kernel == "score"):  # else there is no softmax
        start(_CHUNKS, rows * chunks, chunks, *scratch)
    start(_MERGE, rows, chunks, *scratch)
