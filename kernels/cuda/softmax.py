"""Launchers of score.cu, temperature.cu and sketch.cu, which map rows to threads alike."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from calsweep.kernels.cuda.launch import Argument, blocks, launch, same_gpu
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.cuda.tally import sum_by_key
from calsweep.kernels.interface import (
    SKETCH_BETAS,
    SKETCH_WIDTH,
    Derivatives,
    Scores,
    check_labels,
    check_shapes,
    working_dtype,
)

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WINDOW_BYTES, _MOMENTS, _ORDERS = 16, 5, 4


class Mapping(NamedTuple):
    function: str  # in softmax.cuh
    lanes: int  # threads that share a row or a chunk


_NARROW = Mapping("narrow_rows", 1)
_TEAMS = [Mapping("team_rows", lanes) for lanes in (2, 4, 8, 16, 32)]
_CHUNKS, _MERGE = Mapping("row_chunks", 32), Mapping("merged_chunks", 32)
MAPPINGS = (_NARROW, *_TEAMS, _CHUNKS, _MERGE)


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


def score(logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor) -> Scores:
    device = same_gpu(logits, labels, betas, groups)
    check_shapes(logits, labels, betas, groups)
    shape, dtype = (betas.shape[1], len(logits)), working_dtype(logits.dtype)
    scores = Scores(
        *(torch.empty(shape, dtype=kind, device=device) for kind in (torch.float64, dtype, dtype)),
        *(torch.empty(len(logits), dtype=torch.bool, device=device) for _ in range(2)),
    )
    _walk("score", logits, labels, betas, groups, *scores)
    return scores


def temperature(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None
) -> Derivatives:
    device = same_gpu(logits, labels, betas, groups, weights)
    check_shapes(logits, labels, betas, groups, weights)
    rows, dtype = len(logits), working_dtype(logits.dtype)
    terms = torch.empty((rows, betas.shape[1] * _ORDERS), dtype=torch.float64, device=device)
    by_row = [
        torch.empty(rows, dtype=kind, device=device)
        for kind in (dtype, dtype, torch.bool, torch.bool)
    ]
    weights = None if weights is None else weights.double().contiguous()
    _walk("temperature", logits, labels, betas, groups, weights, terms, *by_row)
    sums = sum_by_key(terms, groups, len(betas))[0].T.reshape(*betas.shape, _ORDERS)
    return Derivatives(sums, *by_row)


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
    kernel: str, logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, *more: Argument
) -> None:
    logits = _as_stored(logits)
    (rows, classes), count, items = logits.shape, betas.shape[1], _items(logits.dtype)
    inputs = logits, labels.contiguous(), betas.double().contiguous(), groups.contiguous()

    def start(mapping: Mapping, teams: int, *chunks: Argument) -> None:
        program, grid = program_of(kernel, logits.dtype, mapping), (blocks(teams, mapping.lanes),)
        launch(program, kernel, grid, *inputs, rows, classes, len(betas), count, *chunks, *more)

    room = _room(logits)
    fitting = [_NARROW] if classes <= items else [m for m in _TEAMS if room <= m.lanes * items]
    if fitting:
        start(fitting[0], rows, 0, None, None, None)
        return
    chunks, dtype = _chunks(logits), working_dtype(logits.dtype)
    scratch = (
        torch.empty((rows, chunks), dtype=dtype, device=logits.device),
        torch.empty((rows, chunks), dtype=torch.int32, device=logits.device),
        torch.empty((rows, count, chunks, _MOMENTS), dtype=dtype, device=logits.device),
    )
    start(_CHUNKS, rows * chunks, chunks, *scratch)
    start(_MERGE, rows, chunks, *scratch)
