"""Independent random streams from the user's seeds, which are often both 0."""

import enum


class Purpose(enum.IntEnum):
    FOLDS = 0
    BUCKETS = 1
    WEIGHTS = 2
    PHANTOM = 3
    NOISE = 4
    OUTCOMES = 5
    ROUTING = 6
    AUDIT = 7


def seed_for(purpose: Purpose, seed: int) -> int:
    return seed * 8 + purpose
