from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import calsweep
from calsweep import InputError
from helpers import covers, evaluate, row, stated, value, warnings_of, width
from simulations import drift_errors

DRIFT = "sweep=drift", "data.id=id"


def talks(gap, count=3000, turns=8):
    unit, turn = np.divmod(np.arange(count * turns), turns)
    return stated(count * turns, 0.9, gap(turn)) | {"id": unit, "turn": turn}


def test_a_gap_that_grows_faster_each_turn(write, command):
    path = write(**talks(lambda turn: 0.008 * turn**2))
    status, out, _ = command("run", path, *DRIFT, "-o", "out")
    assert (status, "drift_streak ≤ 3" in out, "No gate is set" in out) == (0, True, True)
    results = calsweep.load("out")
    for metric, truth in ("drift_slope", 0.056), ("drift_acceleration", 0.016):
        found = row(results, metric)
        assert 0 < found["ci_low"] < truth < found["ci_high"]
    assert command("run", path, *DRIFT, "gate.epsilon=0.5")[0] == 3
    assert command("run", path, *DRIFT, "gate.rules=[{metric:drift_streak,max:7}]")[0] == 0

    assert len(pl.read_parquet("out/conversations")) == len(results.conversations)
    command("run", path, "-o", "out")
    assert not list(Path("out").glob("conversations/*"))


def test_a_streak_within_the_noise_raises_no_flag():
    right = np.array([180, 179, 178, 177, 176, 175])
    unit, turn = np.divmod(np.random.default_rng(0).permutation(1200), 6)
    columns = {"confidence": [0.9] * 1200, "correct": (unit + 33 * turn) % 200 < right[turn]}
    results = evaluate(*DRIFT, "gate.epsilon=0.5", **columns, id=unit, turn=turn)
    streak = results.gates.filter("binding", metric="drift_streak")
    assert streak.select("value", "ci_low", "verdict").row(0) == (5, 0, "pass")


@pytest.mark.parametrize("gap", ["0.1, uneven", "hard ones last longer", "an error may end it"])
def test_no_drift_is_seldom_flagged(gap):
    assert max(drift_errors.flags(gap, False, 300, trials=40).values()) <= 5


def test_drift_is_flagged():
    assert drift_errors.flags("up 0.02 a turn", True, 100, trials=20)["growing"] >= 90
    assert drift_errors.flags("up 0.02 a turn", False, 2000, trials=3)["streak"] == 100


def test_against_least_squares_with_missing_turns_in_any_order():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(talks(lambda turn: 0.03 * turn, 100)).with_columns(
        pl.col("turn") ** 2 - 3, w=rng.lognormal(size=800)
    )
    frame = frame.sample(500, shuffle=True, seed=0)
    settings = [*DRIFT, "data.weight=w", "calibrators=none"]
    results = calsweep.evaluate(data=frame, overrides=settings)
    turn, weight = frame["turn"].to_numpy(), frame["w"].to_numpy()
    gap = (frame["confidence"] - frame["correct"]).to_numpy()
    for metric, order in ("drift_slope", 1), ("drift_acceleration", 2):
        expected = order * np.polyfit(turn, gap, order, w=weight**0.5)[0]
        assert value(results, metric) == pytest.approx(expected)
    lasts = frame.group_by("id").agg(pl.max("turn"))["turn"]
    for each in set(turn):
        expected = np.average(gap[turn == each], weights=weight[turn == each])
        assert value(results, "turn_gap", param=each) == pytest.approx(expected)
        assert value(results, "turn_reach", param=each) == (lasts >= each).sum()
    in_order = calsweep.evaluate(data=frame.sort("id", "turn"), overrides=settings)
    assert_frame_equal(results.metrics, in_order.metrics)


def test_single_conversations_are_listed():
    gaps = {
        "rises": {1: 0.1, 2: 0.2, 4: 0.3, 5: 0.4, 9: 0.5, 10: 0.1},
        "dips": {1: 0.1, 2: 0.2, 3: 0.1, 4: 0.3, 5: 0.4, 6: 0.5},
        "short": {7: 0.6, 8: 0.7},
        "flat": dict.fromkeys(range(6), 0.3),
    }
    rows = [("m", name, turn, gap) for name, own in gaps.items() for turn, gap in own.items()]
    frame = pl.DataFrame(rows[::-1] * 2, ["model", "id", "turn", "confidence"], orient="row")
    settings = [*DRIFT, "data.by=model", "calibrators=none"]
    listed = calsweep.evaluate(data=frame.with_columns(correct=False), overrides=settings)
    assert listed.conversations.drop("job", "source", "calibrator", "fixed_t").rows() == [
        ("m", "rises", 4, 1, 9, 0.1, 0.5)
    ]


@pytest.mark.parametrize("form", ["bootstrap.buckets=2048", "bootstrap.buckets=null"])
def test_repeats_of_a_turn_add_nothing(form):
    once = talks(lambda turn: 0.02 * turn, 150, 4)
    often = {name: np.tile(column, 10) for name, column in once.items()}
    results = [evaluate(*DRIFT, form, **each) for each in (once, often)]
    for metric, param in ("drift_slope", None), ("turn_gap", 2):
        widths = [width(each, metric, param=param) for each in results]
        assert widths[0] == pytest.approx(widths[1], rel=0.03)


def test_a_float32_turn_can_be_named():
    columns = talks(lambda _: 0, 50, 4)
    columns["turn"] = (columns["turn"] / 10).astype(np.float32)
    assert row(evaluate(*DRIFT, **columns), "turn_gap", param=0.3)["n"] == 50


def test_one_turn_has_no_trend():
    results = evaluate(*DRIFT, **talks(lambda _: 0, 50, 1))
    assert (value(results, "drift_slope"), value(results, "drift_streak")) == (None, 0)


@pytest.mark.parametrize(
    ("settings", "turn", "words"),
    [
        (["sweep=drift"], [0, 1], r"names each row's conversation\. Set data\.id"),
        ([*DRIFT, "data.turn=step"], [0, 1], r"no column 'step'.*Set data\.turn"),
        (DRIFT, ["a", "b"], r"data\.turn needs a number"),
        (DRIFT, [0, None], "column 'turn', row 1"),
        (DRIFT, [0, np.inf], "must be finite"),
    ],
)
def test_what_is_lacking_is_named(settings, turn, words):
    with pytest.raises(InputError, match=words):
        evaluate(*settings, **stated(2), id=[0, 1], turn=turn)


def test_the_trend_by_hand():
    frame = drift_errors.conversations(np.random.default_rng(0), 80, lambda t: 0.02 * t, 0.9)
    found = row(calsweep.evaluate(data=frame, overrides=DRIFT), "drift_trend")
    x = pl.col("turn") - pl.col("turn").mean()
    sums = frame.group_by("id").agg(a=x.dot(pl.col("confidence") - pl.col("correct")), d=x.dot(x))
    a, d = sums["a"].to_numpy(), sums["d"].to_numpy()
    slope = a.sum() / d.sum()
    margin = np.linalg.norm((a - slope * d) / (d.sum() - d))
    margin *= stats.t.ppf(0.975, d.sum() ** 2 / (d @ d) - 1)
    expected = slope, slope - margin, slope + margin
    assert (found["value"], found["ci_low"], found["ci_high"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("gap", "status"),
    [
        (lambda turn: 0.03 * turn, 3),
        (lambda turn: -0.012 * turn, 3),
        (lambda turn: 0.3 - 0.03 * turn, 0),
        (lambda _: 0.1, 0),
    ],
    ids=["grows", "grows below 0", "shrinks", "stays"],
)
def test_a_rule_on_growth(gap, status, write, command):
    words = "run", write(**talks(gap, 500)), *DRIFT, "drift.turns=9"
    assert command(*words, "gate.rules=[{metric:drift_growing,max:0}]")[0] == status


def test_survivors_make_a_slope_and_a_streak_but_no_flag():
    frame = drift_errors.survivors(np.random.default_rng(0), 20_000)
    results = calsweep.evaluate(data=frame, overrides=[*DRIFT, "calibrators=none"])
    assert row(results, "drift_slope")["ci_low"] > 0.01
    assert covers(results, "drift_trend", 0)
    assert (value(results, "drift_growing"), value(results, "drift_streak") > 5) == (0, True)
    assert results.gates["verdict"].to_list() == ["pass"]


def test_conversations_that_end_on_an_error_are_warned_of():
    frame = drift_errors.ending_on(np.random.default_rng(0), 2000, False)
    results = calsweep.evaluate(data=frame, overrides=DRIFT)
    assert (row(results, "drift_trend")["ci_low"] > 0, value(results, "drift_growing")) == (True, 0)
    assert "end on an error" in warnings_of(results)


def test_a_streak_that_cannot_be_flagged_is_skipped(write, command):
    path = write(**talks(lambda turn: 0.1 * turn, turns=3))
    status, out, err = command("run", path, *DRIFT, "gate.epsilon=0.5", "-o", "out")
    assert (status, "Skipped drift_streak" in out, "With 3 turns" in err) == (0, True, True)
    streaks = calsweep.load("out").gates.filter(metric="drift_streak")
    assert set(streaks["verdict"]) == {"skipped"}
