import json

import numpy as np
import polars as pl
import pytest
import scipy.special
import scipy.stats
from matplotlib.figure import Figure

import calsweep
from calsweep.engine import crowding
from common.logs import clicks
from helpers import assert_same, evaluate, row, rule, stated, value, verdicts, warnings_of
from ranks import on_ranks

PLAIN, RATIO = "calibrators=none", "observed_expected"
BOUNDED = rule("metric:observed_expected,min:0.8,max:1.25")


def measured(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[PLAIN, *settings])


def model(rows=100_000, **how):
    return clicks(np.random.default_rng(2), rows, **how)


def schemes(results):
    return (
        results.metrics.filter(metric="ece", slice="all")["scheme"]
        .unique(maintain_order=True)
        .to_list()
    )


def test_bins_of_log_odds():
    frame = model(20_000, slope=0.24).vstack(
        pl.DataFrame({"probs": [0.0, 1.0], "label": [False, True]})
    )
    results = measured(frame, "binning.scheme=logit", "binning.bins=24")
    assert scipy.special.logit(results.bins["low"][1:].to_numpy()) == pytest.approx(
        np.arange(-11, 12)
    )
    assert (results.bins["low"][0], results.bins["high"][-1], results.bins["n"][-1]) == (0, 1, 1)
    number = (pl.col("probs") / (1 - pl.col("probs"))).log().ceil().clip(-11, 12)
    sums = frame.group_by(number.alias("bin")).agg((pl.col("probs") - pl.col("label")).sum())[
        "probs"
    ]
    assert value(results) == pytest.approx(sums.abs().sum() / len(frame))


def test_the_default_job_sees_what_one_bin_hides(command):
    model(slope=0.24).write_parquet("clicks.parquet")
    status, out, err = command("run", "clicks.parquet", "gate.epsilon=0.001", "-o", "out")
    results = calsweep.load("out")
    assert status == 3
    assert "ece (15 log-odds bins)" in out
    assert "Most rows share one bin" in err
    assert row(results, scheme="width")["ci_high"] < 0.001 < row(results, scheme="logit")["ci_low"]
    assert results.to_dict()["ece"] == value(results, scheme="width")
    assert row(results, RATIO)["ci_low"] < 1 < row(results, RATIO)["ci_high"]
    assert (
        "the model is miscalibrated by 0.19 points"
        in command("report", "out", "--format", "markdown")[1]
    )
    axis = calsweep.plot(results, "reliability", Figure().subplots())
    assert axis.get_xscale() == axis.get_yscale() == "logit"


def test_it_is_added_only_where_it_is_needed_and_no_scheme_is_chosen():
    assert schemes(evaluate(**stated(2000))) == ["width"]
    assert schemes(measured(model(2000))) == ["width", "logit"]
    assert schemes(measured(model(2000), "binning.scheme=width")) == ["width"]
    assert schemes(measured(model(2000), "binning.add_logit=false")) == ["width"]
    assert schemes(measured(model(2000), "binning.scheme=width", "binning.add_logit=null")) == [
        "width",
        "logit",
    ]


def test_a_sure_classifier_gets_them_only_if_they_show_more():
    def mirrored(slope):
        return model(slope=slope).select(confidence=1 - pl.col("probs"), correct=~pl.col("label"))

    assert schemes(measured(mirrored(0.24))) == ["width", "logit"]
    assert_same(measured(mirrored(1)), measured(mirrored(1), "binning.scheme=width"))


def test_the_first_rows_do_not_decide(monkeypatch, run):
    ordinary = pl.DataFrame(stated(1000, 0.5)).rename({"confidence": "probs", "correct": "label"})
    frame = pl.concat([ordinary, model(5000)])
    frame.write_parquet("clicks.parquet", row_group_size=500)
    results = run("clicks.parquet")
    assert schemes(results) == ["width", "logit"]
    assert_same(on_ranks(2, "clicks.parquet")[1], results, 1e-8)
    monkeypatch.setattr(crowding, "looks_crowded", lambda *_: True)
    assert_same(run("clicks.parquet"), results)


def test_a_recorded_config_gives_the_same_again():
    results = measured(model(2000))
    again = calsweep.evaluate(data=model(2000), config=json.loads(results.jobs["config"][0]))
    assert_same(again, results)


def test_a_baseline_is_measured_in_the_same_bins(run):
    new = model(slope=0.24).with_row_index("id")
    new.write_parquet("new.parquet")
    new.with_columns(probs=pl.col("probs") + 0.1).write_parquet("old.parquet")
    results = run(
        "new.parquet", PLAIN, "compare.baseline=old.parquet", rule("metric:ece,worse_by:0")
    )
    assert results.gates.select("scheme", "verdict").rows() == [
        ("width", "pass"),
        ("logit", "pass"),
    ]


def summed(frame, *settings):
    meter = calsweep.Accumulator([PLAIN, *settings])
    for part in frame.iter_slices(5000):
        meter.update(data=part)
    return meter


def test_a_loop_that_keeps_only_sums(monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 50_000)
    meter = summed(model(30_000))
    assert meter.state_dict()["folded"]
    assert_same(meter.compute(), measured(model(30_000)))


def test_a_state_that_was_summed_without_them(monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 50_000)
    frame = pl.concat(
        [
            model(25_000),
            pl.DataFrame(stated(5000)).rename({"confidence": "probs", "correct": "label"}),
        ]
    )
    frame, meter = frame.sample(fraction=1, shuffle=True, seed=0), calsweep.Accumulator([PLAIN])
    state = summed(frame[:20_000], "binning.add_logit=false").state_dict()
    state |= {"version": 2, "settings": meter.state_dict()["settings"]}
    del state["folded"]["has_old_cells"], state["folded"]["counts"][-2]
    meter.load_state_dict(state)
    meter.load_state_dict(meter.state_dict())
    meter.update(data=frame[20_000:])
    results = meter.compute()
    assert_same(results, measured(frame, "binning.scheme=width"))
    assert "summed without bins of log-odds" in warnings_of(results)


def test_such_a_state_passes_no_bound_on_ece(monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 50_000)
    meter = calsweep.Accumulator([PLAIN, "gate.epsilon=0.01"])
    state = summed(model(20_000), "binning.add_logit=false", "gate.epsilon=0.01").state_dict()
    state |= {"version": 2, "settings": meter.state_dict()["settings"]}
    del state["folded"]["has_old_cells"], state["folded"]["counts"][-2]
    meter.load_state_dict(state)
    verdicts = dict(meter.compute().gates.select("metric", "verdict").rows())
    assert verdicts == {"ece": "pass", "log_odds_bins": "inconclusive"}


@pytest.mark.parametrize("events", [0, 3, 20])
def test_the_ratio_has_the_limits_of_a_poisson_count(events):
    frame = pl.DataFrame({"probs": np.full(20_000, 0.001), "label": np.arange(20_000) < events})
    found = row(measured(frame, "bootstrap.resamples=10000"), RATIO)
    low, high = scipy.stats.gamma.ppf([0.025, 0.975], [events or 1e-9, events + 1]) / 20
    assert [found["value"], found["ci_low"], found["ci_high"]] == pytest.approx(
        [events / 20, low, high], 0.07, 1e-9
    )


def test_the_ratio_is_undefined_where_nothing_is_expected():
    assert value(measured(pl.DataFrame({"probs": [0.0, 0.0], "label": [0, 1]})), RATIO) is None


@pytest.mark.parametrize(
    ("times", "expected"), [(1, ["pass", "pass"]), (1.6, ["fail", "pass"]), (0.5, ["pass", "fail"])]
)
def test_a_rule_bounds_it_on_both_sides(times, expected):
    assert measured(model(times=times), BOUNDED).gates["verdict"].to_list() == expected


@pytest.mark.parametrize(("invalid", "verdict"), [(3, "pass"), (100, "inconclusive")])
def test_missing_rows_may_be_events_or_sure_predictions(invalid, verdict):
    frame = model().with_columns(probs=pl.when(pl.int_range(pl.len()) >= invalid).then("probs"))
    results = measured(frame, BOUNDED, "data.invalid=drop")
    assert verdicts(results, rule="max") == verdicts(results, rule="min") == {"all": verdict}


def test_a_ceiling_above_the_rate_is_pointed_out():
    assert "never predicts one" in warnings_of(measured(model(), "gate.epsilon=0.05"))
    assert "never predicts one" not in warnings_of(measured(model(), "gate.epsilon=0.001"))


def test_behind_a_judge_each_scheme_has_its_own_figure():
    frame = model(slope=0.24).select(
        confidence="probs",
        judge="label",
        correct=pl.when(pl.int_range(pl.len()).hash() % 2 == 0).then("label"),
    )
    results = measured(frame, "data.judge=judge")
    assert value(results, scheme="logit") > 3 * value(results, scheme="width")
