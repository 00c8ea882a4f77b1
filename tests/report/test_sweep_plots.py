"""Several folders as one, and plots that average, filter and run along dates."""

import datetime
import warnings

import numpy as np
import polars as pl
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure

import calsweep
from calsweep import InputError
from helpers import stated

QUICK = ["calibrators=none", "bootstrap.resamples=100", "slices=platform"]
DAYS = [datetime.date(2024, 1, day) for day in (30, 2, 9)]


def rows(seed):
    return stated(200, seed=seed) | {"platform": ["ios", "web"] * 100}


@pytest.fixture
def swept(write):
    for seed, step in np.ndindex(3, 2):
        write(f"runs/{seed}/{step}.parquet", **rows(10 * seed + step))
    return calsweep.run("runs/{seed}/{step}.parquet", "a", QUICK)


def drawn(results, picture="sweep", **choices):
    ax = calsweep.plot(results, picture, Figure().add_subplot(), **choices)
    return ax, [line.get_xydata() for line in ax.lines if len(line.get_xdata())]


@pytest.mark.parametrize("where", [{}, {"slice": "ios"}, {"platform": "ios"}, {"seed": (0, 2)}])
def test_a_mean_over_seeds(swept, where):
    ax, (line,) = drawn(swept, over="seed", **where)
    name = where.get("slice", where.get("platform", "all"))
    eces = swept.metrics.filter(pl.col("seed").is_in(where.get("seed", range(3))))
    by_step = eces.filter(metric="ece", slice=name).group_by("step")
    steps, means, spreads = by_step.agg(pl.mean("value"), sd=pl.std("value")).sort("step")
    np.testing.assert_allclose(line, np.c_[steps, means])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx(
        ((means - spreads).min(), (means + spreads).max())
    )
    assert "mean ± SD over seed" in ax.get_xlabel()


def test_other_plots_and_choices(swept):
    assert len(drawn(swept)[1]) == 3
    assert len(drawn(swept, "intervals", over="seed")[1][0]) == 2
    assert len(drawn(swept, "slices", over=["seed", "step"])[1][0]) == 2
    assert len(drawn(swept, input_kind="confidence", seed=1)[1]) == 1
    for choices, words in [
        ({"over": "sead"}, "Did you mean 'seed'"),
        ({"picture": "reliability", "over": "seed"}, "has no means"),
        ({"input_kind": "logits"}, "No results have"),
        ({"against": "platform"}, "neither numbers nor dates"),
    ]:
        with pytest.raises(InputError, match=words):
            drawn(swept, **choices)


def test_jobs_under_other_settings_are_not_averaged(swept):
    calsweep.run("runs/{seed}/{step}.parquet", "b", [*QUICK, "binning.closed=left"])
    with pytest.raises(InputError, match=r"differ in 'binning\.closed'"):
        drawn(["a", "b"], over=["seed", "folder"])


@pytest.mark.parametrize("how", ["capture", "data.by", "slices"])
def test_along_dates(how, write):
    for day in DAYS:
        write(f"logs/{day}.parquet", **rows(day.day), date=[day] * 200)
    path = "logs/{date}.parquet" if how == "capture" else "logs"
    results = calsweep.run(path, "out", QUICK + ([] if how == "capture" else [f"{how}=date"]))
    ax, (line,) = drawn(results, metric="accuracy", against="date" if how == "slices" else None)
    expected = [(date2num(day), np.mean(rows(day.day)["correct"])) for day in sorted(DAYS)]
    np.testing.assert_allclose(line, expected, 1e-12)
    assert "Jan" in " ".join(ax.xaxis.get_major_formatter().format_ticks(ax.get_xticks()))
    for day in DAYS[0], str(DAYS[0]):
        ((point,),) = drawn(results, "intervals", metric="accuracy", date=day)[1]
        assert point[0] == pytest.approx(expected[-1][1])


def test_several_folders(swept, write):
    other = calsweep.run(write("late/x.parquet", **rows(99)).replace("x", "{step}"), "b", QUICK)
    both = calsweep.load(["a", "b", "./a"])
    assert (both.path, both.metrics.columns) == (None, swept.metrics.columns)
    assert len(both.bins) == len(swept.bins) + len(other.bins)
    assert both.jobs.select("seed", "step").rows()[-2:] == [(2, "1"), (None, "x")]
    assert calsweep.load(["a"]).metrics.equals(swept.metrics)
    with pytest.raises(InputError, match="no results here"):
        calsweep.load(["a", "runs"])


def test_folders_with_the_same_jobs(swept):
    calsweep.run("runs/{seed}/{step}.parquet", "b", [*QUICK, "binning.bins=5"])
    both = calsweep.load(["a", "b"])
    assert both.jobs["job"].n_unique() == 12
    eces = both.metrics.filter(metric="ece").join(both.jobs, ["job", "folder"])
    assert set(eces.select("folder", "bins").rows()) == {("a", 15), ("b", 5)}


def test_means_over_sources_and_of_only_the_chosen_jobs(swept, write):
    write("runs/3/1.parquet", **rows(31))
    more = calsweep.run("runs/{seed}/{step}.parquet", "a", QUICK)
    with warnings.catch_warnings(action="error"):
        ((first,),) = drawn(more, "intervals", over="seed", step=0)[1]
    folders = [f"of_{seed}" for seed in range(3)]
    for seed, folder in enumerate(folders):
        calsweep.run(f"runs/{seed}/{{step}}.parquet", folder, QUICK)
    assert drawn(folders, over="source")[1][0][0, 1] == pytest.approx(first[0])
    for seed, name in np.ndindex(2, 2):
        write(f"twice/{seed}/{name}.parquet", **rows(seed))
    with pytest.raises(InputError, match="Several sources have the same"):
        drawn(calsweep.run("twice/{seed}/*.parquet", "b", QUICK), "intervals", over="seed")


def test_keys_of_unlike_types_become_text(write):
    for folder, day in ("a", DAYS[0]), ("b", 7):
        calsweep.run(
            write(f"{folder}.parquet", **rows(0), day=[day] * 200), folder, ["data.by=day"]
        )
    assert set(calsweep.load(["a", "b"]).metrics["day"]) == {"2024-01-30", "7"}
