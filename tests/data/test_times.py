import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import calsweep
from calsweep import InputError
from calsweep.io.read.times import read_times
from helpers import assert_same, daily

QUICK = "calibrators=none", "metrics=gap", "bootstrap.resamples=0"
MONITOR = *QUICK, "studies=monitor", "data.time=time", "monitor.settle=2d"
LOG, TIME = daily(40, 5), pl.col("time")
IN_TOKYO = TIME.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
SPELLINGS = {
    "dates": TIME.dt.date(),
    "nanoseconds": TIME.cast(pl.Datetime("ns")),
    "another zone": IN_TOKYO,
    "an offset": IN_TOKYO.dt.to_string("%FT%T%:z"),
    "Z": TIME.dt.to_string("%FT%T%.3fZ"),
    "day first": TIME.dt.to_string("%d.%m.%Y %H:%M"),
    "month first": TIME.dt.to_string("%-m/%-d/%y %-I:%M %p"),
    "slashes": TIME.dt.to_string("%Y/%m/%d"),
    "words": TIME.dt.to_string("%B %-d, %Y"),
    "a spreadsheet's": TIME.dt.to_string("%d-%b-%y"),
    "mail": IN_TOKYO.dt.to_string("%a, %d %b %Y %T %z"),
    "a web server's": IN_TOKYO.dt.to_string("%d/%b/%Y:%T %z"),
    "JavaScript": IN_TOKYO.dt.to_string("%a %b %d %Y %T GMT%z (Japan Standard Time)"),
    "ctime": TIME.dt.to_string("%c"),
    "digits": TIME.dt.to_string("%Y%m%d").cast(pl.Int64),
    "digits to the hour": TIME.dt.to_string("%Y%m%d%H").cast(pl.Int64),
    "digits to the second": TIME.dt.to_string("%Y%m%d%H%M%S"),
    "Go": IN_TOKYO.dt.to_string("%F %T %z JST"),
    "Unix seconds": TIME.dt.epoch("ms") / 1000,
    "Unix milliseconds": TIME.dt.epoch("ms"),
}


def days_of(results, by="time"):
    return dict(results.metrics.filter(slice_by=by, metric="gap").select("slice", "n").rows())


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_periods_and_ranges(spelling, form, run):
    getattr(LOG.with_columns(SPELLINGS[spelling]), f"write_{form}")(f"log.{form}")
    for settings in MONITOR, (*QUICK, "slice_bins.time=[2026-01-10,2026-02]"):
        assert_same(run(f"log.{form}", *settings), calsweep.evaluate(data=LOG, overrides=settings))


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("2026-03-01 12:30 AM", "2026-03-01T00:30"),
        ("1 March 2026 at 12:30:15.5 p.m.", "2026-03-01T12:30:15.5"),
        ("2026-03-01 00:30 -0330", "2026-03-01T04:00"),
        ("2026-03-01 00:30:00 UTC+2", "2026-02-28T22:30"),
        ("20260301T133000Z", "2026-03-01T13:30"),
        (" 2026-3-1 ", "2026-03-01"),
        ("2026-03-01 13", "2026-03-01T13:00"),
        ("639079200000000000", "NaT"),
        ("2026-03", "2026-03-01"),
        *(
            (text, "NaT")
            for text in ("2026-03-01 09:00 EST", "March 1", "Mar-26", "2026-02-30", "13:30")
        ),
        *(
            (text, "NaT")
            for text in ("2026-03-01 25:00", "3pm 1 March 2026", "46000", "2026", "", "soon")
        ),
    ],
)
def test_one_time(text, time):
    assert str(read_times(pa.array([text, "?"]), "UTC", False)[0]).startswith(time)


def test_days_begin_in_the_time_zone(run):
    settings = *MONITOR, "data.time_zone=Asia/Tokyo"
    local = LOG.with_columns(IN_TOKYO.dt.replace_time_zone(None))
    expected = calsweep.evaluate(data=local, overrides=settings)
    assert_same(calsweep.evaluate(data=local, overrides=MONITOR), expected)
    for spelling in "another zone", "Z", "mail", "Unix seconds":
        LOG.with_columns(SPELLINGS[spelling]).write_parquet("log.parquet")
        assert_same(run("log.parquet", *settings), expected)
    with pytest.raises(InputError, match="name a zone"):
        run("log.parquet", "data.time_zone=JST")


def test_an_hour_that_comes_twice(run):
    times = pl.datetime_range(
        datetime.datetime(2026, 10, 25, 0, 10),
        datetime.datetime(2026, 10, 25, 1, 10),
        "1m",
        time_zone="UTC",
        eager=True,
    )
    frame = LOG[:61].with_columns(time=times)
    frame.write_parquet("log.parquet")
    settings = *MONITOR[:-1], "data.time_zone=Europe/Berlin", "monitor.period=15min"
    assert_same(run("log.parquet", *settings), calsweep.evaluate(data=frame, overrides=settings))


def test_shards_may_differ_in_zone_and_unit(run, tmp_path):
    (tmp_path / "log").mkdir()
    LOG[:100].with_columns(IN_TOKYO).write_parquet("log/a.parquet", row_group_size=5)
    LOG[100:].with_columns(TIME.cast(pl.Datetime("ns", "UTC"))).write_parquet("log/b.parquet")
    assert_same(run("log", *MONITOR), calsweep.evaluate(data=LOG, overrides=MONITOR))
    LOG[100:].write_parquet("log/b.parquet")
    with pytest.raises(InputError, match="shards disagree"):
        run("log", *MONITOR)


def test_the_day_may_be_in_the_path(run):
    for (day,), rows in LOG.group_by(TIME.dt.date()):
        rows.drop("time").write_csv(f"{day}.csv")
    assert days_of(run("{time}.csv", *MONITOR)) == days_of(
        calsweep.evaluate(data=LOG, overrides=MONITOR)
    )


def test_periods_of_pandas(run):
    frame = LOG.to_pandas()
    frame.assign(time=pd.PeriodIndex(frame["time"], freq="D")).to_parquet("log.parquet")
    assert_same(run("log.parquet", *MONITOR), calsweep.evaluate(data=LOG, overrides=MONITOR))


def of_texts(texts, *settings):
    data = {"time": texts, "confidence": [0.5] * len(texts), "correct": [1] * len(texts)}
    return list(days_of(calsweep.evaluate(data=data, overrides=[*MONITOR[:-1], *settings])))


def test_day_and_month():
    unclear = ["03/04/2026", "05/04/2026"]
    with pytest.raises(InputError, match=r"ambiguous in '03/04/2026'.*data\.day_first"):
        of_texts(unclear)
    assert of_texts(unclear, "data.day_first=true") == ["2026-04-03", "2026-04-05"]
    assert of_texts(unclear, "data.day_first=false") == ["2026-03-04", "2026-05-04"]
    assert of_texts([*unclear, "13/04/2026"])[0] == "2026-04-03"
    with pytest.raises(
        InputError, match="'13/04/2026' has its day first, and '04/14/2026' its month"
    ):
        of_texts(["13/04/2026", "04/14/2026"])
    with pytest.raises(InputError, match="'04/14/2026' is no date"):
        of_texts(["04/14/2026"], "data.day_first=true")
    with pytest.raises(InputError, match="ambiguous"):
        of_texts(["26/03/14"])


def test_what_is_no_time_is_an_invalid_row():
    with pytest.raises(InputError, match=r"row 1.*'yesterday' is no date"):
        of_texts(["2026-01-01", "yesterday"])
    assert of_texts(["2026-01-01", "yesterday"], "data.invalid=drop") == ["2026-01-01"]


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("bins", "rows"),
    [
        ("[2026-01-11]", {"<2026-01-11": 50, ">=2026-01-11": 150}),
        ("['2026-01-11T09:00+09:00']", {"<2026-01-11": 50, ">=2026-01-11": 150}),
        ("2", {"<2026-01-21": 100, ">=2026-01-21": 100}),
        ("1mo", {"[2026-01-01, 2026-02-01)": 155, "[2026-02-01, 2026-03-01)": 45}),
    ],
)
def test_ranges(bins, rows, form, run):
    frame = LOG.vstack(LOG[:1].with_columns(time=pl.lit(None, pl.Datetime)))
    getattr(frame, f"write_{form}")(f"log.{form}")
    assert days_of(run(f"log.{form}", *QUICK, f"slice_bins.time={bins}")) == rows | {None: 1}


def test_edges_in_a_file_or_from_python(run, tmp_path):
    LOG.write_parquet("log.parquet")
    (tmp_path / "job.yaml").write_text("slice_bins: {time: [2026-01-11]}")
    for config in "job.yaml", {"slice_bins": {"time": [datetime.date(2026, 1, 11)]}}:
        assert days_of(run("log.parquet", *QUICK, config=config))["<2026-01-11"] == 50


@pytest.mark.parametrize(
    "bins", ["[2026-02-01,2026-01-01]", "[2026-01-01,3]", "[01/02/2026]", "0d", "[3]"]
)
def test_bad_edges(bins):
    with pytest.raises(InputError, match="slice_bins"):
        calsweep.evaluate(data=LOG, overrides=[f"slice_bins.time={bins}"])
