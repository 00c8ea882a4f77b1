"""Drift in conversations whose turns share one outcome."""

import numpy as np

from helpers import evaluate, value

PLAIN = "calibrators=none"


def test_confidence_that_grows_in_conversations_with_one_outcome_each():
    rng = np.random.default_rng(0)
    side, turn = np.divmod(np.arange(118 * 3), 3)
    start, has_won = rng.uniform(0.6, 0.8, 118), np.arange(118) % 2 == 0
    for rise, flag in (0.05, 1), (0, 0):
        confidence = start[side] + rise * turn + rng.normal(0, 0.03, len(turn))
        columns = {"confidence": confidence.clip(max=1), "correct": has_won[side], "turn": turn}
        results = evaluate(PLAIN, "studies=drift", "data.id=side", **columns, side=side)
        assert value(results, "drift_growing") == flag
