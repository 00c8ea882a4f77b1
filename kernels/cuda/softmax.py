"""Launchers of score.cu and temperature.cu, which share their mappings of rows to threads."""

from typing import NamedTuple

import torch
from torch import Tensor

from calsweep.kernels.cuda.launch import Argument, blocks, launch, same_gpu
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.cuda.tally import sum_by_key
from calsweep.kernels.interface import Derivatives, Scores, check_rows, working_dtype

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
NARROW = 32
_WINDOW_BYTES, _MOMENTS, _ORDERS = 16, 5, 4


class Mapping(NamedTuple):
    function: str  # in softmax.cuh
    lanes: int  # threads that share a row or a chunk
    items: int  # logits that each of them holds

    def program(self, kernel: str, dtype: torch.dtype) -> Program:
        stored = str(dtype).removeprefix("torch.")
        team = {"TEAM_LANES": self.lanes, "TEAM_ITEMS": self.items}
        return Program.of(
            f"{kernel}.cu", STORED=stored, MAPPING=self.function, NARROW=NARROW, **team
        )


_NARROW = Mapping("narrow_rows", 1, NARROW)
_TEAMS = Mapping("team_rows", 8, 16), Mapping("team_rows", 32, 16), Mapping("team_rows", 32, 32)
_CHUNKS, _MERGE = Mapping("row_chunks", 32, 32), Mapping("merged_chunks", 32, 32)
MAPPINGS = (_NARROW, *_TEAMS, _CHUNKS, _MERGE)


def score(logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor) -> Scores:
    device = same_gpu(logits, labels, betas, groups)
    check_rows(logits, labels, betas, groups)
    shape, dtype = (betas.shape[1], len(logits)), working_dtype(logits.dtype)
    scores = Scores(
        *(torch.empty(shape, dtype=each, device=device) for each in (torch.float64, dtype, dtype)),
        *(torch.empty(len(logits), dtype=torch.bool, device=device) for _ in range(2)),
    )
    _walk("score", logits, labels, betas, groups, *scores)
    return scores


def temperature(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None
) -> Derivatives:
    device = same_gpu(logits, labels, betas, groups, weights)
    check_rows(logits, labels, betas, groups, weights)
    rows, dtype = len(logits), working_dtype(logits.dtype)
    terms = torch.empty((rows, betas.shape[1] * _ORDERS), dtype=torch.float64, device=device)
    by_row = [
        torch.empty(rows, dtype=each, device=device)
        for each in (dtype, dtype, torch.bool, torch.bool)
    ]
    weights = None if weights is None else weights.double().contiguous()
    _walk("temperature", logits, labels, betas, groups, weights, terms, *by_row)
    sums, _ = sum_by_key(terms, groups, len(betas))
    return Derivatives(sums.T.reshape(*betas.shape, _ORDERS), *by_row)


def _walk(
    kernel: str, logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, *own: Argument
) -> None:
    logits = (logits if logits.dtype in DTYPES else logits.float()).contiguous()
    (rows, classes), count = logits.shape, betas.shape[1]
    inputs = logits, labels.contiguous(), betas.double().contiguous(), groups.contiguous()

    def start(mapping: Mapping, teams: int, *chunks: Argument) -> None:
        program, grid = mapping.program(kernel, logits.dtype), (blocks(teams, mapping.lanes),)
        launch(program, kernel, grid, *inputs, rows, classes, count, *chunks, *own)

    # A row that begins inside a 16-byte window takes up the start of that window too.
    aligned = logits.data_ptr() % _WINDOW_BYTES == classes * logits.itemsize % _WINDOW_BYTES == 0
    room = classes if aligned else classes + _WINDOW_BYTES // logits.itemsize - 1
    fitting = [_NARROW] if classes <= NARROW else [m for m in _TEAMS if room <= m.lanes * m.items]
    if fitting:
        start(fitting[0], rows, 0, None, None, None)
        return
    chunks, dtype = -(-room // (_CHUNKS.lanes * _CHUNKS.items)), working_dtype(logits.dtype)
    scratch = (
        torch.empty((rows, chunks), dtype=dtype, device=logits.device),
        torch.empty((rows, chunks), dtype=torch.int32, device=logits.device),
        torch.empty((rows, count, chunks, _MOMENTS), dtype=dtype, device=logits.device),
    )
    start(_CHUNKS, rows * chunks, chunks, *scratch)
    start(_MERGE, rows, chunks, *scratch)
