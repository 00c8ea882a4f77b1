"""Keeping each model's most confident errors, under the keys that ../errors.py defines."""

import numpy as np

from calsweep.kernels.cpu.keys import Block, KeyArrays, number_of
from calsweep.kernels.cpu.launch import Array, inlined
from calsweep.kernels.errors import DROPPED_BITS, LAST_ROW, MOST_DOUBT, NO_ERROR, ROW_BITS


@inlined
def _doubt(confidence: float, outcome: float, is_of_class_1: bool) -> float:
    """Give the probability that a wrong row left for its outcome, and infinity for a right one."""
    doubt = abs(confidence if outcome else 1 - confidence)
    is_wrong = doubt < 0.5 if is_of_class_1 else outcome == 0
    return doubt if is_wrong else np.inf


@inlined
def _most_doubt(kept: Array, count: int) -> float:
    """Give a doubt beyond which no row is kept. Looking must cost less than the rows do."""
    if len(kept) > count:
        return 1.0
    least = kept[0, -1]
    for model in range(len(kept)):
        least = min(least, kept[model, -1])
    bits = (MOST_DOUBT + 1 - (least >> ROW_BITS + 1)) << DROPPED_BITS
    return float(np.int32(bits).view(np.float32)) if least != NO_ERROR else 1.0


@inlined
def keep_errors(
    kept: Array, is_of_class_1: bool, scores: Array, keys: KeyArrays, block: Block, count: int
) -> None:
    """Enter a block's wrong rows in `kept` [models, errors]. Few blocks have one to enter."""
    confidence, outcome, most, found = scores[0], scores[1], _most_doubt(kept, count), 0
    for at in range(count):
        found += _doubt(confidence[at], outcome[at], is_of_class_1) <= most
    for at in range(count if found else 0):
        doubt = _doubt(confidence[at], outcome[at], is_of_class_1)
        if doubt <= most:
            sureness = MOST_DOUBT - (np.int64(np.float32(doubt).view(np.int32)) >> DROPPED_BITS)
            earliness = LAST_ROW - number_of(keys, block.rows[at])
            key = sureness << ROW_BITS + 1 | earliness << 1 | np.int64(outcome[at])
            own = kept[block.slices[0, at]]
            for place in range(len(own) if key > own[-1] else 0):
                own[place], key = max(own[place], key), min(own[place], key)
