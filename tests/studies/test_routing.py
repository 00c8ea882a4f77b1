import numpy as np
import polars as pl
import pytest

from calsweep import InputError
from calsweep.report.formats import as_markdown
from helpers import evaluate, row, rule, value, warnings_of

ROUTING = "studies=routing", "data.id=item"


def tools(items=5000):
    """`honest` is the better tool. `loud` adds 0.3 to its confidence."""
    rng = np.random.default_rng(0)
    chances = np.append(rng.uniform(0.6, 0.9, items), rng.uniform(0.55, 0.7, items))
    return {
        "item": np.tile(np.arange(items), 2),
        "agent": np.repeat(["honest", "loud"], items),
        "confidence": chances + np.repeat([0, 0.3], items),
        "correct": rng.random(2 * items) < chances,
    }


def test_rounding_up_takes_traffic_until_routing_is_calibrated():
    results = evaluate(*ROUTING, **tools())
    honest, calibrated = {"agent": "honest"}, {"calibrator": "isotonic"}
    assert value(results, "stated_share", **honest) < 0.05
    assert value(results, "calibrated_share", **honest, **calibrated) > 0.8
    assert row(results, "honesty_penalty", **honest, **calibrated)["ci_low"] > 0.75
    assert row(results, "honesty_penalty", agent="loud", **calibrated)["ci_high"] < -0.75
    gained = row(results, "calibrated_accuracy", agent=None, **calibrated)
    assert gained["ci_low"] > row(results, "stated_accuracy", agent=None)["ci_high"]
    assert value(results, "tool_rank", **honest) == 1

    def in_the_end(selector):
        return value(results, f"{selector}_share", param=10, **honest)

    assert in_the_end("learned") < 0.4
    assert min(in_the_end("learned_exploring"), in_the_end("learned_probing")) > 0.6


def test_by_hand():
    results = evaluate(
        *ROUTING,
        "routing.exploration=0.3",
        item=[1, 1, 1, 2, 2, 3],
        agent=[*"abcaba"],
        confidence=[0.9, 0.9, 0.2, 0.5, 0.7, 1],
        correct=[1, 0, 1, 1, 0, 1],
    )
    expected = {"stated": 0.25, "uniform": 7 / 12, "best": 1, "stated_probing": 0.175 + 0.3}
    found = {name: value(results, f"{name}_accuracy") for name in expected}
    assert found == pytest.approx(expected)
    assert value(results, "stated_exploring_share", agent="c") == pytest.approx(0.05)
    assert value(results, "tool_score", agent="b") == pytest.approx(-(0.81 + 0.49) / 2)
    assert row(results, "stated_share", agent="b")["n"] == 5
    assert "leaves out 1 answer" in warnings_of(results)
    shares = results.metrics.filter(results.metrics["metric"].str.ends_with("_share"))
    totals = shares.group_by("metric", "param").agg(pl.sum("value"))["value"]
    assert totals.to_list() == pytest.approx([1] * len(totals))


def test_the_order_of_rows_changes_nothing():
    columns = tools(300)
    order = np.random.default_rng(1).permutation(600)
    first, second = (
        evaluate(*ROUTING, **{name: each[rows] for name, each in columns.items()}).metrics
        for rows in (slice(None), order)
    )
    assert first["value"].to_list() == pytest.approx(second["value"].to_list())


def test_panels_slices_and_gates():
    columns = {name: np.tile(each, 2) for name, each in tools(2000).items()}
    results = evaluate(
        *ROUTING,
        "data.by=site",
        "slices=[part,agent]",
        "gate.rules=[{metric:calibrated_accuracy,min:0.6},{metric:honesty_penalty,max:0.1}]",
        **columns,
        site=np.repeat(["east", "west"], 4000),
        part=columns["item"] % 2,
    )
    verdicts = results.gates.group_by("metric", "verdict").len().rows()
    assert sorted(verdicts) == [("calibrated_accuracy", "pass", 6), ("honesty_penalty", "fail", 12)]


def test_tools_that_share_no_item_are_refused():
    with pytest.raises(InputError, match="nothing to route"):
        evaluate(*ROUTING, **tools(50) | {"item": np.arange(100)})


@pytest.mark.parametrize(
    ("more", "floor", "headline"),
    [
        ([], 0.1, "The router passed the gate.\n"),
        ([], 0.99, "The router failed the gate.\n"),
        (["gate.epsilon=0.9"], 0.99, "The router failed the gate. Taken alone, 2 of 2 models"),
        (["gate.epsilon=0.9"], 0.1, "2 of 2 models passed"),
    ],
)
def test_the_reports_headline_has_the_routers_verdict(more, floor, headline):
    results = evaluate(*ROUTING, *more, rule(f"metric:stated_accuracy,min:{floor}"), **tools(500))
    assert as_markdown(results).startswith(f"## {headline}")


def test_a_leaderboard_with_only_a_rule_on_the_router(write, command):
    gate = rule("metric:stated_accuracy,min:0.1")
    assert command("run", write(**tools(500)), "-o", "out", *ROUTING, gate)[0] == 0
    assert "No rule judges a model alone" in command("leaderboard", "out")[1]
