"""From predictions and keys to sums of confidence, outcome, NLL and Brier score, at every β.

With e_k = exp(β·(z_k − max z)), r = Σ e_k and q = Σ e_k² over all classes but the top one:

    confidence = 1/(1 + r)        NLL = log(1 + r) − β·(z_label − max z)
    Brier = (r² + q)/(1 + r)² if the top class is the label, else (1 + q)/(1 + r)² − 2·p_label + 1

Leaving the top class's 1 out of the sums keeps the digits of very confident rows. A block of rows
is scored into cache. One ending then adds it to the tables, and the other stores it.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from calsweep.kernels.cpu.elementary import LOG2_E, clamp_exponent, exp2, log1p, precision
from calsweep.kernels.cpu.keys import Block, KeyArrays, as_tensors, chosen_count, next_block
from calsweep.kernels.cpu.lanes import WIDTH, Lanes, as_int32, convert, gather, load, store, where
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.cpu.predictions import (
    Scratch,
    Stored,
    copy_rows,
    holds_logits,
    is_in_place,
    make_logits,
)
from calsweep.kernels.cpu.score_sums import NO_SUMS, ScoreArrays, add_block
from calsweep.kernels.cpu.softmax import flag_invalid, moments, open_tile
from calsweep.kernels.rows import SCORES, Predictions, RowKeys, Scores, check_betas
from calsweep.kernels.tables import ScoreTables

_CONFIDENCE, _OUTCOME, _CORRECT, _NLL, _BRIER = range(len(SCORES))


class _Outputs(NamedTuple):
    """`Scores` as arrays."""

    confidence: Array
    outcome: Array
    correct: Array
    nll: Array
    brier: Array
    invalid: Array


def sum_scores(predictions: Predictions, keys: RowKeys, betas: Tensor, tables: ScoreTables) -> None:
    check_betas(predictions, keys, betas)
    rows, stored = len(predictions.values), Stored.of(predictions)
    arrays = KeyArrays.of(keys, rows, len(betas) // keys.fold_count, tables.layout)
    sums = ScoreArrays.of(tables, betas.shape[1], chosen_count(arrays))
    _run(stored, arrays, betas, _outputs(stored, 0, 0), sums, 0, rows)


def score(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
    check_betas(predictions, keys, betas)
    rows, stored = len(predictions.values), Stored.of(predictions)
    arrays = KeyArrays.of(keys, rows, len(betas) // keys.fold_count)
    outputs = _outputs(stored, betas.shape[1], rows)

    def work(start: int, stop: int) -> None:
        _run(stored, arrays, betas, outputs, NO_SUMS, start, stop)

    in_parallel(work, rows, predictions.classes * betas.shape[1])
    return Scores(*as_tensors(*outputs))


def _outputs(stored: Stored, count: int, rows: int) -> _Outputs:
    nll, brier = np.empty((2, count, rows), stored.values.dtype)
    outcome, correct, invalid = np.empty((3, rows), np.bool_)
    return _Outputs(np.empty((count, rows)), outcome, correct, nll, brier, invalid)


def _run(
    stored: Stored,
    keys: KeyArrays,
    betas: Tensor,
    outputs: _Outputs,
    sums: ScoreArrays,
    start: int,
    stop: int,
) -> None:
    block, scratch = Block.of(keys, stored.block_rows), Scratch.of(stored)
    scores = np.empty((betas.shape[1], len(SCORES), len(block.rows)))
    narrow = as_array(betas).astype(stored.values.dtype)
    _score(stored, keys, narrow, outputs, sums, block, scratch, scores, start, stop)


@kernel
def _score(
    stored: Stored,
    keys: KeyArrays,
    betas: Array,
    outputs: _Outputs,
    sums: ScoreArrays,
    block: Block,
    scratch: Scratch,
    scores: Array,
    start: int,
    stop: int,
) -> None:
    is_scaled = len(scores) > stored.are_probabilities
    while start < stop:
        count, start = next_block(keys, block, start, stop, scratch.logits.shape[1])
        if not count:
            return
        if is_in_place(stored, block, count):
            row = np.int64(block.rows[0])
            values = stored.values[row : row + count]
        else:
            values = scratch.values[:count]
            copy_rows(stored, block, values)
        logits = values if holds_logits(stored) else scratch.logits[:count]
        if not holds_logits(stored):
            make_logits(stored, values, block, scratch, is_scaled)
        for first in range(0, count, WIDTH):
            top = load(scratch.stated.top, first)
            if stored.are_probabilities:
                _copy_stated(scratch, first, scores)
            if is_scaled:
                scaled_top = _score_tile(stored, logits, block, scratch, betas, first, scores)
                top = top if stored.are_probabilities else scaled_top
            _mark_outcomes(stored, top, load(block.labels, first), first, scores)
        if len(outputs.invalid):
            _store_block(scores, block, count, outputs)
        else:
            add_block(scores, keys, block, count, sums)


@inlined
def _put(scores: Array, which: int, score: int, first: int, values: Lanes) -> None:
    at = (which * scores.shape[1] + score) * scores.shape[2] + first
    store(scores, at, convert(values, scores), WIDTH)


@inlined
def _copy_stated(scratch: Scratch, first: int, scores: Array) -> None:
    _put(scores, 0, _CONFIDENCE, first, load(scratch.stated.confidence, first))
    _put(scores, 0, _NLL, first, load(scratch.stated.nll, first))
    _put(scores, 0, _BRIER, first, load(scratch.stated.brier, first))


@inlined
def _score_tile(
    stored: Stored,
    logits: Array,
    block: Block,
    scratch: Scratch,
    betas: Array,
    first: int,
    scores: Array,
) -> Lanes:
    """Score WIDTH rows at each β, and give their top classes."""
    tile = open_tile(logits, block.labels, block.groups, first, len(logits), scratch.columns)
    flag_invalid(tile, block.invalid)
    right, count = tile.top == tile.label, betas.shape[1]
    for which in range(int(stored.are_probabilities), count):
        beta = gather(betas, which, tile.group * count)
        rest = moments(logits, tile, scratch.columns, beta * LOG2_E, precision(beta).least_exponent)
        confidence = 1.0 / (convert(rest.e, scores) + 1.0)
        share = convert(confidence, beta)
        label_share = exp2(clamp_exponent(tile.margin * (beta * LOG2_E))) * share
        squares = (where(right, rest.e * rest.e, 1.0) + rest.ee) * (share * share)
        brier = squares + where(right, 0.0, 1.0 - 2.0 * label_share)
        if stored.reading.positive:
            confidence = where(tile.top == 1, confidence, 1.0 - confidence)
        _put(scores, which, _CONFIDENCE, first, confidence)
        _put(scores, which, _NLL, first, log1p(rest.e) - beta * tile.margin)
        _put(scores, which, _BRIER, first, brier * 0.5 if stored.values.shape[1] == 1 else brier)
    return tile.top


@inlined
def _mark_outcomes(stored: Stored, top: Lanes, label: Lanes, first: int, scores: Array) -> None:
    right = as_int32(top == label)
    outcome = as_int32(label == 1) if stored.reading.positive else right
    for which in range(len(scores)):
        _put(scores, which, _OUTCOME, first, outcome)
        _put(scores, which, _CORRECT, first, right if stored.has_classes else outcome)


@inlined
def _store_block(scores: Array, block: Block, count: int, outputs: _Outputs) -> None:
    first = block.rows[0]
    for at in range(count):
        row = first + np.uint64(at)
        outputs.outcome[row] = scores[0, _OUTCOME, at] != 0
        outputs.correct[row] = scores[0, _CORRECT, at] != 0
        outputs.invalid[row] = block.invalid[at]
    for which in range(len(scores)):
        for at in range(count):
            row = first + np.uint64(at)
            outputs.confidence[which, row] = scores[which, _CONFIDENCE, at]
            outputs.nll[which, row] = scores[which, _NLL, at]
            outputs.brier[which, row] = scores[which, _BRIER, at]
