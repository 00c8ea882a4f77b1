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
    CONFORMAL = 8
    SAMPLE = 9
    HALVES = 10
    CHOICE = 11


_APART = 0x1E3779B97F4A7C10  # takes purposes from 8 on away from the next seed's first ones


def seed_for(purpose: Purpose, seed: int) -> int:
    return (seed * 8 + purpose % 8) ^ (purpose // 8 * _APART)
