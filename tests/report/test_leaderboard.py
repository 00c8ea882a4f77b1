import numpy as np
import polars as pl
import pytest

import calsweep
from helpers import evaluate, rule, stated, warnings_of

GATE = "gate.epsilon=0.05"


@pytest.fixture
def board(write):
    rng = np.random.default_rng(0)
    for name, right, gap, rows in (
        ("boastful", 0.95, -0.3, 5000),
        ("modest", 0.8, 0, 5000),
        ("good", 0.9, 0, 5000),
        ("tiny", 0.99, 0, 5),
    ):
        label = rng.random(rows) < 0.85
        write(f"models/{name}.parquet", **stated(rows, right + gap, gap), label=label)
    return calsweep.run("models/{rank}.parquet", "out", [GATE])


def test_the_leaderboard_ranks_only_those_that_pass(board, command):
    frame = calsweep.leaderboard("out")
    assert frame.equals(calsweep.leaderboard(board))
    assert frame.select("rank", "key_rank", "verdict", "epsilon").rows() == [
        (1, "good", "pass", 0.05),
        (2, "modest", "pass", 0.05),
        (None, "tiny", "inconclusive", 0.05),
        (None, "boastful", "fail", 0.05),
    ]
    assert frame["majority_accuracy"][0] == pytest.approx(0.85, abs=0.02)
    status, out, _ = command("leaderboard", "out")
    assert (status, "ε = 0.05" in out) == (0, True)
    assert out.index("modest") < out.index("(not beaten)") < out.index("Not ranked")
    assert out.index("Not ranked") < out.index("boastful")


def test_models_under_other_gates_are_ranked_apart(board, command):
    calsweep.run("models/{rank}.parquet", "out", ["gate.epsilon=0.5"])
    calsweep.run("models/{rank}.parquet", "ungated")
    assert calsweep.leaderboard("out").filter(rank=1)["key_rank"].to_list() == ["boastful"]
    assert "no job here has a gate" in command("leaderboard", "ungated")[2]
    calsweep.run("models/{rank}.parquet", "swept", ["gate.epsilon=0.05,0.5,null"], multirun=True)
    firsts = calsweep.leaderboard("swept").filter(pl.col("rank") == 1)
    assert firsts.select("epsilon", "key_rank").rows() == [(0.05, "good"), (0.5, "boastful")]
    for name, more in ("good", []), ("modest", ["slices=label"]):
        calsweep.run(f"models/{name}.parquet", "mixed", ["gate.epsilon=0.2", *more])
    assert calsweep.leaderboard("mixed")["rank"].to_list() == [1, 1]
    assert "Run without a gate" in command("leaderboard", "swept")[1]


@pytest.mark.parametrize("how", ["omits", "nan", "weight 0"])
def test_nobody_gains_by_leaving_out_hard_questions(how, write, command):
    rng = np.random.default_rng(0)
    is_hard = np.arange(20_000) % 2 == 0
    for name, hard, easy in ("honest", 0.6, 0.78), ("shy", 0.43, 0.77):
        chance = np.where(is_hard, hard, easy)
        columns = {
            "confidence": chance,
            "correct": rng.random(20_000) < chance,
            "w": chance * 0 + 1,
        }
        if name == "shy":
            columns = {
                "omits": {key: column[~is_hard] for key, column in columns.items()},
                "nan": columns | {"confidence": np.where(is_hard, np.nan, chance)},
                "weight 0": columns | {"w": 1.0 * ~is_hard},
            }[how]
        write(f"{name}.parquet", **columns)
    settings = GATE, "data={invalid:drop,weight:w}"
    # With no ids and no invalid rows, only the leaderboard can tell that rows are lacking.
    status, rank = (4, None) if how == "nan" else (0, 2)
    assert command("run", "{model}.parquet", "-o", "out", *settings)[0] == status
    honest, shy = calsweep.leaderboard("out").to_dicts()
    assert (honest["model"], honest["rank"], honest["rows_omitted"]) == ("honest", 1, 0)
    assert (shy["rank"], shy["n"], shy["rows_omitted"]) == (rank, 10_000, 10_000)
    assert shy["accuracy"] > honest["accuracy"]
    assert shy["ranked_accuracy"] == pytest.approx(shy["accuracy"] / 2)
    out = command("leaderboard", "out")[1]
    assert "20,000" in out
    assert "10,000 rows omitted" in out


def test_nor_by_leaving_out_a_few_heavy_ones():
    weight, right = np.where(np.arange(1000) < 10, 50.0, 1), np.arange(1000) % 5 > 0
    full = pl.DataFrame({"confidence": 0.8, "correct": right & (weight == 1), "w": weight})
    frame = pl.concat(
        [full.with_columns(m=pl.lit("full")), full[10:].with_columns(m=pl.lit("shy"))]
    )
    results = calsweep.evaluate(data=frame, overrides=["gate.epsilon=1", "data={by:m,weight:w}"])
    first, second = calsweep.leaderboard(results)["ranked_accuracy"]
    assert first == pytest.approx(second)


def test_ranks_that_the_data_cannot_tell_apart(write, command):
    for name, right in ("a", 1800), ("b", 1605), ("c", 1600), ("d", 1200):
        write(f"{name}.parquet", confidence=[right / 2000] * 2000, correct=np.arange(2000) < right)
    board = calsweep.leaderboard(calsweep.run("{model}.parquet", "out", [GATE]))
    ranks = board.select("rank", "best_rank", "worst_rank").rows()
    assert ranks == [(1, 1, 1), (2, 2, 3), (3, 2, 3), (4, 4, 4)]
    out = command("leaderboard", "out")[1]
    assert ("3 (2 to 3)" in out, "cannot tell apart" in out) == (True, True)


@pytest.mark.parametrize(("gap", "status"), [(0, 0), (0.25, 3)])
def test_small_slices_are_skipped_unless_they_are_shown_to_fail(gap, status, write, command):
    topic = np.arange(57).repeat([100_000] + [150] * 56)
    path = write(**stated(len(topic), 0.9, gap=gap * (topic > 0)), topic=topic)
    assert (
        command("run", path, "-o", "out", GATE, "slices=topic", "gate.min_units=200")[0] == status
    )
    if not status:
        assert calsweep.leaderboard("out")["slices_skipped"].to_list() == [56]
        assert "56 slices skipped" in command("leaderboard", "out")[1]


def uninformative():
    rng = np.random.default_rng(0)
    coin, chance = rng.random(20_000), rng.uniform(0.55, 0.95, 20_000)
    yield pytest.param({"probs": [1e-6] * 20_000, "label": coin < 0.03}, False, id="always 1e-6")
    yield pytest.param({"confidence": [0.7] * 20_000, "correct": coin < 0.7}, False, id="constant")
    yield pytest.param({"confidence": 1.5 - chance, "correct": coin < chance}, False, id="reversed")
    yield pytest.param({"confidence": chance, "correct": coin < chance}, True, id="informative")


@pytest.mark.parametrize(("columns", "is_informative"), list(uninformative()))
def test_a_confidence_that_says_nothing_passes_with_a_warning(columns, is_informative):
    results = evaluate(GATE, "binning.bins=2", **columns)
    board = calsweep.leaderboard(results)
    assert board.select("verdict", "is_informative").rows() == [("pass", is_informative)]
    assert ("not shown to tell one outcome" in warnings_of(results)) != is_informative
    advised = evaluate(rule("metric:auroc,min:0.6"), **columns).gates.filter("binding")
    assert advised["verdict"].to_list() == ["pass" if is_informative else "fail"]
