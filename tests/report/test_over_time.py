import datetime
import re
from pathlib import Path

import polars as pl
import pytest
from matplotlib import dates
from matplotlib.figure import Figure

import calsweep
from helpers import daily

MONITOR = "studies=monitor", "data.time=time", "slices=region", "bootstrap.resamples=100"


@pytest.fixture
def changed(command):
    daily(60, 400, lambda day, region: 0.3 * (day >= 50) * (region == "eu")).write_parquet(
        "log.parquet"
    )
    settings = *MONITOR, "monitor.settle=2d", "monitor.tolerance=0.12"
    return lambda *more: command("run", "log.parquet", *settings, *more, "-o", "out")


def test_the_terminal(changed):
    status, out, _ = changed("gate.epsilon=0.12")
    assert status == 3
    assert re.search(r"region=eu +2026-02-20 +now +2026-02-2[0-3]\n", out)
    assert re.search(r"2026-03-01 +400 .*not judged", out)
    assert "fail: an alarm was raised" in out
    assert "time,region" not in out
    assert "2026-01-15" not in out


def test_the_report_leads_with_time_and_marks_the_alarm(changed, command):
    assert changed()[0] == 0
    text = command("report", "out", "--format", "markdown")[1]
    assert text.startswith("## Calibration has changed where region is eu, since about 2026-02-20.")
    assert "58 periods, from 2026-01-01 to 2026-02-27" in text
    assert "where time" not in text
    command("report", "out")
    titles = re.findall("<h3>(.*?)</h3>", Path("out/report.html").read_text("utf-8"))
    assert titles[:3] == ["Gap over time", "Gap over time: region=eu", "ECE over time"]
    axis = calsweep.plot("out", "periods", Figure().subplots(), against="region=eu")
    (alarm,) = (line for line in axis.lines if line.get_label() == "alarm")
    raised = (
        calsweep.load("out")
        .metrics.filter(metric="monitor_alarm", calibrator="none", slice_by="time,region", value=1)[
            "slice"
        ]
        .min()
    )
    assert f"{dates.num2date(alarm.get_xdata()[0]):%F},eu" == raised


def test_a_healthy_log_and_one_that_was_always_off(command):
    both = pl.concat(
        daily(20, gap=gap).with_columns(model=pl.lit(name)) for name, gap in (("a", 0), ("b", 0.2))
    )
    for rows, said in (
        (both.filter(model="a"), "No alarm was raised in 20 periods"),
        (both, "For b, calibration has been off overall from the start"),
    ):
        rows.write_parquet("log.parquet")
        command("run", "log.parquet", *MONITOR, "data.by=model", "-o", "out")
        assert said in command("report", "out", "--format", "markdown")[1]


def test_days_that_were_run_as_models_are_pointed_to_the_study(command):
    for (day,), rows in daily(3).group_by(pl.col("time").dt.date()):
        rows.write_parquet(f"{day}.parquet")
    command("run", "{day}.parquet", "-o", "out")
    assert "studies=monitor data.time=day" in command("report", "out", "--format", "markdown")[1]


def test_a_change_that_lasts_comes_before_one_that_is_over(command):
    frame = daily(100, 400, lambda day, _: 0.25 * ((day // 5 == 2) | (day >= 90)))
    frame[0, "time"], frame[1, "time"] = datetime.datetime.min, datetime.datetime.max
    frame.write_parquet("log.parquet")
    command("run", "log.parquet", *MONITOR[:2], "monitor.tolerance=0.05", "-o", "out")
    text = command("report", "out", "--format", "markdown")[1]
    assert text.startswith("## Calibration has changed overall, since about 2026-04-01.")
    assert "was off overall from about 2026-01-11 to about 2026-01-15. The alarm was raised" in text
    assert command("report", "out")[0] == 0
    assert (
        "without 2 stray periods"
        in calsweep.plot("out", "periods", Figure().subplots()).get_xlabel()
    )
