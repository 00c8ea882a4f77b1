"""A wrong row as one integer, which is greater the surer the model was, and then the earlier.

So keeping the greatest few is a reduction, and gives the same rows in any order. From the top, the
bits are the complement of the doubt, the complement of the row's number, and the outcome. The doubt
is the probability that was left for the outcome, as a float32 without its last bits.
cpu/errors.py and cuda/errors.cuh make these keys.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

DOUBT_BITS, DROPPED_BITS, ROW_BITS = 26, 4, 36
MOST_DOUBT, LAST_ROW = 2**DOUBT_BITS - 1, 2**ROW_BITS - 1
NO_ERROR = 0
_DIGITS = 5  # of the doubt, that its bits keep

Keys = npt.NDArray[np.int64]


class Error(NamedTuple):
    row: int
    confidence: float


def decode(key: int) -> Error:
    bits = (MOST_DOUBT - (key >> ROW_BITS + 1)) << DROPPED_BITS
    doubt = float(f"{np.int32(bits).view(np.float32):.{_DIGITS}g}")
    return Error(LAST_ROW - (key >> 1 & LAST_ROW), doubt if key & 1 else 1 - doubt)


def keys_of(confidence: npt.NDArray[np.float64], outcome: Keys, rows: Keys) -> Keys:
    """Give the keys of some wrong rows."""
    doubt = np.where(outcome, confidence, 1 - confidence).astype(np.float32)
    sureness = MOST_DOUBT - (doubt.view(np.int32).astype(np.int64) >> DROPPED_BITS)
    return np.asarray(sureness << ROW_BITS + 1 | (LAST_ROW - rows) << 1 | outcome)


def greatest(ours: Keys, theirs: Keys) -> Keys:
    """Merge two lists of keys along their last axis, into one as long as the first."""
    both = np.sort(np.concatenate([ours, theirs], axis=-1))
    return both[..., ::-1][..., : ours.shape[-1]].copy()
