import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from calsweep import InputError
from calsweep.core import limits
from calsweep.core.errors import TooEarlyError
from common.logs import clicks
from helpers import assert_same, daily, overconfident, row, rule, value, verdicts, warnings_of
from ranks import on_ranks

MONITOR = "studies=monitor", "data.time=time", "calibrators=none", "bootstrap.resamples=100"
GATE = "gate.epsilon=0.05"
DAY = pl.col("time").dt.date()


def monitored(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[*MONITOR, *settings])


def first_with(results, metric, by="time"):
    return results.metrics.filter(metric=metric, slice_by=by, value=1)["slice"].min()


def jump(at, size=0.2, only=None):
    return lambda day, region: size * (day >= at) * (region == (only or region))


@pytest.mark.parametrize("more", [[], ["data.weight=w"], ["data.id=unit", "data.weight=w"]])
def test_a_periods_figures_are_those_of_its_rows_alone(more):
    frame = daily(6, 150, 0.1).with_columns(w=1 + pl.col("confidence"), unit=pl.int_range(900) // 3)
    frame = frame.filter(datetime.date(2026, 1, 3) != DAY)[:-147].sample(fraction=1, shuffle=True)
    settings = "metrics=[accuracy,gap,nll,brier,ece,mce,observed_expected]", "slices=region", *more
    ours = monitored(frame, *settings).metrics.filter(~pl.col("metric").str.starts_with("monitor"))
    slices = "slices=[day,[day,region]]", "calibrators=none"
    theirs = calsweep.evaluate(
        data=frame.with_columns(day=DAY), overrides=[*settings, *slices]
    ).metrics
    columns = "slice", "metric", "n", "value"
    ours, theirs = (
        side.filter(pl.col("slice").str.starts_with("2026")).sort("slice", "metric")
        for side in (ours, theirs)
    )
    assert set(ours["slice_by"]) == {"time", "time,region"}
    assert set(ours.filter(slice="2026-01-06")["n"]) == {3}
    assert_frame_equal(ours.select(columns), theirs.select(columns))
    gaps = (
        side.filter(metric="gap").select(pl.col("ci_high") - pl.col("ci_low"))
        for side in (ours, theirs)
    )
    assert np.median(np.divide(*gaps)) == pytest.approx(1, 0.15)


def test_the_other_figures_are_as_without_the_study():
    frame = daily(5)
    without = calsweep.evaluate(data=frame, overrides=[*MONITOR[2:], "slices=region"]).metrics
    ours = monitored(frame, "slices=[region,time]").metrics.filter(
        ~pl.col("slice_by").str.starts_with("time"), pl.col("metric") != "monitor_alarm"
    )
    assert_frame_equal(ours.drop("job"), without.drop("job"))


@pytest.mark.parametrize(
    ("period", "names"),
    [
        ("1w", ["2025-12-29", "2026-01-05", "2026-01-12"]),
        ("1mo", ["2026-01", "2026-02"]),
        ("12h", ["2026-01-01T00:00", "2026-01-01T12:00", "2026-01-02T00:00"]),
        ("1y", ["2026-01"]),
    ],
)
def test_periods_are_named_by_their_start(period, names):
    found = monitored(daily(40, 20), f"monitor.period={period}").metrics
    assert found.filter(slice_by="time", metric="gap")["slice"].to_list()[:3] == names


def test_an_alarm_says_where_and_since_when_and_fails_the_gate():
    results = monitored(daily(100, 400, jump(90, 0.25, "eu")), GATE, "slices=region")
    assert verdicts(results, metric="monitor_alarm")["eu"] == "fail"
    assert verdicts(results, metric="monitor_alarm")["us"] == "pass"
    assert "fail" not in verdicts(results, metric="ece").values()
    assert first_with(results, "monitor_changed", "time,region") == "2026-04-01,eu"
    assert "2026-04-01" <= first_with(results, "monitor_alarm", "time,region") < "2026-04-05"
    assert set(results.gates["slice_by"]) == {"all", "region"}


def test_an_alarm_is_raised_on_its_day_and_stays():
    frame = daily(120, gap=lambda day, _: 0.15 * (day // 20 == 2))
    raised = datetime.date.fromisoformat(first_with(monitored(frame, GATE), "monitor_alarm"))
    assert value(monitored(frame.filter(raised >= DAY), GATE), "monitor_alarm") == 1
    assert value(monitored(frame.filter(raised > DAY), GATE), "monitor_alarm") == 0
    results = monitored(frame, GATE)
    assert value(results, "monitor_alarm") == 1
    changed = results.metrics.filter(metric="monitor_changed", value=1)["slice"]
    assert changed[0] == "2026-02-10"
    assert "2026-02-27" < changed[-1] < "2026-03-04"
    after_the_fix = monitored(frame, GATE, "monitor.since=2026-03-02")
    assert set(after_the_fix.gates["verdict"]) == {"pass"}
    assert row(after_the_fix)["n"] == 60 * 200


def test_errors_that_cancel_raise_it_too():
    frame, rng = daily(60), np.random.default_rng(1)
    true = (
        pl.when(datetime.date(2026, 2, 10) <= DAY)
        .then(1.4 - pl.col("confidence"))
        .otherwise("confidence")
    )
    results = monitored(frame.with_columns(correct=pl.Series(rng.random(len(frame))) < true), GATE)
    assert first_with(results, "monitor_changed") == "2026-02-10"


def test_the_tolerance():
    frame = daily(100, 500, 0.045)
    assert value(monitored(frame), "monitor_alarm") == 1
    for setting in "gate.epsilon=0.06", rule("metric:ece,max:0.06"), "monitor.tolerance=0.06":
        assert value(monitored(frame, setting), "monitor_alarm") == 0


def test_repeated_and_heavy_rows_are_no_more_evidence():
    frame = daily(100, 30).with_row_index("unit")
    repeated = pl.concat([frame] * 40)
    assert value(monitored(repeated, "data.id=null"), "monitor_alarm") == 1
    assert value(monitored(repeated, "data.id=unit"), "monitor_alarm") == 0
    assert value(monitored(frame.with_columns(w=40.0), "data.weight=w"), "monitor_alarm") == 0


def test_large_days_may_differ_by_chance():
    results = monitored(daily(60, 5000, spread=0.03), GATE)
    assert results.metrics.filter(metric="gap", slice_by="time")["ci_low"].max() > 0.05
    assert set(results.gates["verdict"]) == {"pass"}


@pytest.mark.parametrize("metric", ["ece", "accuracy", "auroc"])
def test_the_gate_allows_for_days_that_differ(metric):
    def reach(frame, *settings):
        check = monitored(frame, rule(f"metric:{metric},max:0.9"), *settings).gates.row(
            0, named=True
        )
        return check["ci_high"] - check["value"]

    even, uneven = daily(30, 2000, 0.1), daily(30, 2000, 0.1, spread=0.05)
    if metric == "auroc":  # on odd days, the order is reversed
        flipped = pl.when(DAY.dt.day() % 2 == 1).then(1.4 - pl.col("confidence"))
        uneven = even.with_columns(confidence=flipped.otherwise("confidence"))
    assert reach(uneven) > 3 * reach(even) > 4 * reach(even, "gate.looks=once")


def test_sums_and_rows_resample_periods_alike():
    frame, settings = daily(30, 300, 0.1, spread=0.05), (GATE, "slices=region")
    with_rows = monitored(frame, *settings, "metrics=[ece,ece_floor]").gates
    assert_frame_equal(monitored(frame, *settings).gates.drop("job"), with_rows.drop("job"))


def test_one_period_shows_nothing_of_how_periods_differ():
    results = monitored(daily(1, 50_000), GATE)
    assert verdicts(results, metric="ece") == {"all": "inconclusive"}
    assert "All rows are of one period" in warnings_of(results)
    assert "under 10 even periods" in warnings_of(results)
    assert verdicts(monitored(daily(1, 50_000), GATE, "gate.looks=once"), metric="ece") == {
        "all": "pass"
    }


def test_a_margin_is_judged_over_periods():
    frame = daily(40, 500).with_row_index("id")
    worse = frame.with_columns(correct=pl.col("correct") & (DAY.dt.day() % 10 > 0))
    both = pl.concat(
        [frame.with_columns(model=pl.lit("old")), worse.with_columns(model=pl.lit("new"))]
    )
    settings = "data.by=model", "compare.baseline=old", rule("metric:accuracy,worse_by:0.09")
    where = {"metric": "accuracy", "model": "new"}
    assert verdicts(monitored(both, *settings, "gate.looks=once"), **where) == {"all": "pass"}
    assert verdicts(monitored(both, *settings), **where) == {"all": "inconclusive"}


@pytest.fixture
def late_labels():
    """Of the last three days, only the errors have their labels yet."""
    frame = daily(30).with_row_index("id")
    has_come = (datetime.date(2026, 1, 28) > DAY) | ~pl.col("correct")
    frame.drop("correct").write_parquet("log.parquet")
    frame.filter(has_come).select("id", "correct").write_parquet("labels.parquet")
    return frame, has_come


def test_late_labels(late_labels, run):
    frame, settings = late_labels[0], [*MONITOR, GATE, "calibrators=[none,platt]", "slices=region"]
    joined = "log.parquet", *settings, "data.labels_path=labels.parquet"
    assert value(run(*joined), "monitor_alarm") == 1
    results = run(*joined, "monitor.settle=3d")
    settled = monitored(frame[: 27 * 200], *settings)
    for table in "gates", "calibrators":
        assert_frame_equal(
            *(getattr(one, table).drop("job", "source") for one in (results, settled))
        )
    last = {"slice": "2026-01-30"}
    assert value(results, "accuracy", **last) == value(results, "monitor_judged", **last) == 0
    assert value(results, "monitor_alarm", **last) is None


def test_labels_may_be_null_until_they_are_due(late_labels):
    frame, has_come = late_labels
    frame = frame.with_columns(correct=pl.when(has_come).then("correct"))
    assert row(monitored(frame, "monitor.settle=3d"))["n"] == 27 * 200
    with pytest.raises(InputError, match="is null"):
        monitored(frame, "monitor.settle=2d")


def test_a_log_with_nothing_to_judge_yet_is_inconclusive(command):
    daily(3).write_parquet("log.parquet")
    for setting in "monitor.settle=3d", "monitor.since=2026-01-04":
        status, _, err = command("run", "log.parquet", *MONITOR, GATE, setting)
        assert status == 4
        assert "no period can be judged yet" in err
    (outcome,), *_ = on_ranks(2, "log.parquet", *MONITOR, setting)
    assert isinstance(outcome.error, TooEarlyError)


def test_an_unfinished_day_does_not_settle_a_whole_one():
    def judged(hour):
        frame = daily(10).filter(pl.col("time") < datetime.datetime(2026, 1, 10, hour))
        return row(monitored(frame, "monitor.settle=1d"))["n"] // 200

    assert list(map(judged, (0, 1, 6, 23))) == [8, 8, 8, 9]


def test_todays_date_is_an_unfinished_day():
    today = datetime.datetime.now(datetime.UTC).date()
    frame = daily(10).with_columns(time=DAY + (today - datetime.date(2026, 1, 10)))
    assert row(monitored(frame, "monitor.settle=1d"))["n"] == 8 * 200


def test_since_leaves_out_the_period_that_it_falls_within():
    assert row(monitored(daily(40), "monitor.period=1mo", "monitor.since=2026-01-30"))["n"] == 1800


def test_the_time_of_a_label_is_not_joined_on(run):
    frame = daily(20).with_row_index("id").with_columns(time=DAY)
    frame.drop("correct").write_parquet("log.parquet")
    arrival = pl.col("time") + pl.duration(days=pl.col("correct").cast(pl.Int64))
    frame.select("id", "correct", arrival).write_parquet("labels.parquet")
    results = run("log.parquet", *MONITOR, "data.labels_path=labels.parquet")
    assert_same(results, monitored(frame))


def test_labels_that_have_stopped_hold_up_the_gate(run):
    frame = daily(60).with_row_index("id")
    frame.drop("correct").write_parquet("log.parquet")
    settings = *MONITOR, GATE, "data.labels_path=labels.parquet", "monitor.settle=3d"
    frame.filter(DAY.dt.weekday() < 6).select("id", "correct").write_parquet("labels.parquet")
    assert set(run("log.parquet", *settings).gates["verdict"]) == {"pass"}
    frame[: 50 * 200].select("id", "correct").write_parquet("labels.parquet")
    results = run("log.parquet", *settings)
    assert verdicts(results, metric="recent_labels") == {"all": "inconclusive"}
    assert "No row after 2026-02-19 has been scored" in warnings_of(results)


def test_a_missing_row_does_not_hold_up_the_alarm():
    frame = daily(40)
    frame[7, "confidence"] = None
    assert set(monitored(frame, GATE, "data.invalid=drop").gates["verdict"]) == {"pass"}


def test_bins_of_log_odds_hide_no_error_in_the_middle():
    frame, rng = daily(30, 400), np.random.default_rng(1)
    middle = frame.with_columns(confidence=pl.Series(rng.uniform(0.7, 0.91, len(frame))))
    error = 0.18 * (0.805 - pl.col("confidence")).sign() * (DAY.dt.day() > 20)
    middle = middle.with_columns(
        correct=pl.Series(rng.random(len(frame))) < pl.col("confidence") + error
    )
    assert (
        first_with(monitored(middle, GATE, "binning.scheme=[width,logit]"), "monitor_changed")
        == "2026-01-21"
    )


@pytest.mark.parametrize(("times", "since"), [(1, None), (3, "2026-02-10"), (0, "2026-02-10")])
def test_rare_events_with_few_negatives_kept(times, since):
    rng, day = np.random.default_rng(0), np.arange(60).repeat(20_000)
    frame = clicks(rng, len(day), times=np.where(day < 40, 1, times))
    frame = frame.with_columns(
        time=np.datetime64("2026-01-01") + day, w=pl.when("label").then(1).otherwise(100)
    )
    frame = frame.filter(pl.col("label") | pl.Series(rng.random(len(day)) < 0.01))
    results = monitored(frame, "data.weight=w", "monitor.tolerance=0.0006")
    assert first_with(results, "monitor_changed") == since


@pytest.mark.parametrize("gate", [[], [GATE]])
@pytest.mark.parametrize(("times", "alarm"), [(1, 0), (2, 1)])
def test_the_default_tolerance_sees_a_rare_rate_double(times, alarm, gate):
    rng, day = np.random.default_rng(0), np.arange(30).repeat(20_000)
    frame = clicks(rng, len(day), times=np.where(day < 15, 1, times))
    results = monitored(frame.with_columns(time=np.datetime64("2026-01-01") + day), *gate)
    assert value(results, "monitor_alarm") == alarm


def test_no_events_where_few_are_due_is_no_alarm():
    frame = daily(100, 50).with_columns(
        confidence=0.0002, correct=False, w=pl.col("confidence") ** 4
    )
    results = monitored(frame, "data.weight=w", "monitor.tolerance=0.00001")
    assert value(results, "monitor_alarm") == 0
    assert value(monitored(frame.with_columns(confidence=1.0, correct=True)), "monitor_alarm") == 0


@pytest.mark.parametrize(("year", "rows"), [(2026, 1), (2199, 100)])
def test_a_stray_date_settles_nothing(year, rows):
    frame = daily(10)
    frame[list(range(rows)), "time"] = datetime.datetime(year, 10, 1)
    assert row(monitored(frame, "monitor.settle=3d"))["n"] == 7 * 200 - rows


def test_its_settings_without_it_are_pointed_out():
    results = calsweep.evaluate(data=daily(2), overrides=["data.time=time"])
    assert "data.time has no effect without studies=monitor" in warnings_of(results)


def test_a_null_time_is_an_invalid_row():
    frame = daily(12)
    frame[7, "time"] = None
    with pytest.raises(InputError, match=r"'time'.*row 7.*null"):
        monitored(frame)
    results = monitored(frame, "data.invalid=drop", GATE, "monitor.settle=1d")
    assert results.account.select("rows_due", "rows_invalid").row(0) == (2200, 1)


def test_bad_predictions_in_a_period_that_is_only_shown():
    frame = daily(5).with_columns(w=1.0)
    frame[999, "confidence"] = float("nan")
    with pytest.raises(InputError, match="row 999"):
        monitored(frame, "monitor.settle=1d")
    results = monitored(frame, "monitor.settle=1d", "data.invalid=drop", "data.weight=w")
    assert (row(results)["n"], row(results, slice="2026-01-05")["n"]) == (800, 199)


def test_each_model_has_its_own_periods_and_alarm():
    models = {"a": daily(40), "b": daily(30, gap=jump(20))}
    both = pl.concat(frame.with_columns(model=pl.lit(name)) for name, frame in models.items())
    results = monitored(both, "data.by=model", "slices=region").metrics
    for name, frame in models.items():
        alone, columns = (
            monitored(frame, "slices=region").metrics,
            ["slice", "metric", "n", "value"],
        )
        assert_frame_equal(results.filter(model=name)[columns], alone[columns])


def test_slices_by_the_truth_have_no_alarm():
    results = monitored(daily(20), GATE, "slices=correct")
    assert verdicts(results, metric="monitor_alarm") == {"all": "pass"}


def test_files_batches_ranks_and_a_loop_agree(run, block_bytes):
    frame = daily(20, 60, jump(10, 0.4)).with_columns(unit=pl.int_range(1200) // 2)
    settings = (
        *MONITOR,
        GATE,
        "slices=region",
        "monitor.settle=2d",
        "data.id=unit",
        "calibrators=[none,platt]",
    )
    expected, meter = monitored(frame, *settings), calsweep.Accumulator(settings)
    for part in frame.iter_slices(170):
        meter.update(data=part)
    assert_same(meter.compute(), expected, 1e-8)
    frame.with_columns(day=DAY).write_parquet("log", partition_by="day")
    block_bytes(1000)
    assert_same(run("log", *settings), expected, 1e-8)
    assert_same(on_ranks(3, "log", *settings)[1], expected, 1e-8)


@pytest.mark.parametrize("calibrators", ["[none,temperature]", "[platt]"])
def test_a_gpu_gives_the_same(gpu, calibrators):
    logits, labels = overconfident(400)
    settings = [
        *MONITOR,
        "slices=region",
        "monitor.settle=1d",
        "bootstrap={resamples:50,buckets:16}",
    ]
    settings += [f"calibrators={calibrators}", "binning.bins=4"]
    data = daily(5, 80).select("time", "region")
    on_card, on_host = (
        calsweep.evaluate(logits, labels, data=data, overrides=[*settings, f"device={device}"])
        for device in ("cuda", "cpu")
    )
    assert_same(on_card, on_host, 2e-5)


@pytest.mark.parametrize(
    "setting", ["bootstrap.resamples=0", "bootstrap.buckets=null", "binning.scheme=[mass,logit]"]
)
def test_other_bootstraps_and_bins(setting):
    assert (
        first_with(monitored(daily(30, gap=jump(20, 0.3)), setting), "monitor_changed")
        == "2026-01-21"
    )


def test_it_keeps_only_sums(monkeypatch):
    monkeypatch.setattr("calsweep.stats.summary.rows.Rows.__init__", None)
    assert set(monitored(daily(20), GATE, "slices=region").gates["metric"]) == {
        "ece",
        "monitor_alarm",
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.time=null", "data.time must name a column"),
        ("data.time=correct", "needs a date or a timestamp"),
        ("data.time=confidence", "is no date or time"),
        ("monitor.period=1m", "no length of time"),
        ("monitor.period=0d", "above 0"),
        ("monitor.tolerance=-1", "monitor.tolerance"),
        ("monitor.since=March", "be a date"),
        ("binning.scheme=mass", "width or logit"),
        ("slice_bins.time=2", "monitor.period cuts"),
        ("studies=[monitor,verification]", "does not go with monitor"),
        ("data.judge=region", "does not go with data.judge"),
        (rule("metric:classwise_ece,max:0.1"), "periods that differ"),
        ("monitor.period=1h", "periods: 4"),
    ],
)
def test_refusals(setting, message, monkeypatch):
    monkeypatch.setattr(limits, "PERIODS", 10)
    with pytest.raises(InputError, match=message):
        monitored(daily(2), setting)


def test_a_null_time_gets_advice_about_times():
    frame = daily(2)
    frame[3, "time"] = None
    with pytest.raises(InputError, match=r"row 3 .*in no period.*data.invalid=drop") as caught:
        monitored(frame)
    assert "unanswered" not in str(caught.value)
    assert row(monitored(frame, "data.invalid=drop"))["n"] == len(frame) - 1


def test_after_an_alarm_no_number_of_rows_is_said_to_settle_a_check():
    steady, changed = (
        monitored(daily(30, gap=gap), GATE).gates.filter(metric="ece").row(0, named=True)
        for gap in (0.04, jump(24))
    )
    assert steady["verdict"] == changed["verdict"] == "inconclusive"
    assert (steady["rows_needed"] > steady["n"], changed["rows_needed"]) == (True, None)
