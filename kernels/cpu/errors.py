"""Keeping each model's most confident errors, under the keys that ../errors.py defines."""

import numpy as np

from calsweep.kernels.cpu.keys import Block, KeyArrays, number_of
from calsweep.kernels.cpu.launch import Array, inlined
from calsweep.kernels.errors import DROPPED_BITS, LAST_ROW, MOST_DOUBT, ROW_BITS


@inlined
def keep_errors(
    kept: Array, is_of_class_1: bool, scores: Array, keys: KeyArrays, block: Block, count: int
) -> None:
    """Enter a block's wrong rows in `kept` [models, errors]. It uses the block's slots up."""
    sureness, confidence, outcome = block.slots, scores[0], scores[1]
    most_doubt = 0.5 if is_of_class_1 else np.inf
    for at in range(count):  # apart from the rare insertions, so that it is vectorised
        doubt = confidence[at] if outcome[at] else 1 - confidence[at]
        is_wrong = (doubt < most_doubt) & (is_of_class_1 | (outcome[at] == 0))
        bits = np.int64(np.float32(abs(doubt)).view(np.int32)) >> DROPPED_BITS
        sureness[at] = MOST_DOUBT - bits if is_wrong else -1
    last = np.uint64(kept.shape[1] - 1)
    for at in range(count):
        model = np.uint64(block.slices[0, at])
        if sureness[at] >= kept[model, last] >> ROW_BITS + 1:
            earliness = LAST_ROW - number_of(keys, block.rows[at])
            key = sureness[at] << ROW_BITS + 1 | earliness << 1 | np.int64(outcome[at])
            for place in range(kept.shape[1] if key > kept[model, last] else 0):
                kept[model, place], key = max(kept[model, place], key), min(kept[model, place], key)
