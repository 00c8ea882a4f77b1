"""Missing rows are taken at a metric's true bounds, which do not decide whether it has a sign."""

import numpy as np
import pytest

from helpers import evaluate, rule, stated


def test_a_few_missing_rows_move_separation_towards_minus_one():
    columns, floor = stated(20_000), rule("metric:separation,min:0.02")
    unanswered = np.arange(20_000) < 20
    lacking = evaluate(floor, "calibrators=none", **columns, unanswered=unanswered)
    (check,) = lacking.gates.to_dicts()
    low = lacking.metrics.filter(metric="separation")["ci_low"].item()
    assert check["ci_low"] == pytest.approx(0.999 * low - 0.001)
    assert (check["verdict"], check["absolute"]) == ("pass", False)
