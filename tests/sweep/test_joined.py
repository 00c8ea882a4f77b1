"""Files that are one source, with a part of their path as a column."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import calsweep
from helpers import assert_same, overconfident, row, stated, warnings_of

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")

ROWS, NAMES = 200, ["a", "b[1]", "c"]


def files(pattern, column):
    """One for each name, and one with all."""
    frames, truth = [], np.arange(ROWS) % 2
    for seed, name in enumerate(NAMES):
        rng = np.random.default_rng(seed)
        sure = rng.uniform(0.5, 1, ROWS)
        right = rng.random(ROWS) < sure
        said = np.where(right, truth, 1 - truth)
        frame = pl.DataFrame(
            {
                "item": range(ROWS),
                "confidence": sure,
                "correct": right,
                "said": said,
                "label": truth,
            }
        )
        (path := Path(pattern.replace("@", name))).parent.mkdir(parents=True, exist_ok=True)
        frame.write_csv(path) if path.suffix == ".csv" else frame.write_parquet(path)
        frames.append(frame.with_columns(pl.lit(name).alias(column)))
    pl.concat(frames).write_parquet("all.parquet")


@pytest.mark.parametrize(
    ("column", "settings"),
    [
        (
            "judge",
            ["studies=judges", "gate.epsilon=0.3", "data.agent=judge", "data.prediction=said"],
        ),
        ("agent", ["sweep=routing"]),
        ("run", ["sweep=repeats", "slices=run"]),
        ("model", ["data.by=model", "compare.baseline=c"]),
    ],
)
def test_a_file_each_gives_what_one_file_does(column, settings, run):
    files("in/@.csv", column)
    results = run(f"in/{{{column}}}.csv", "data.id=item", *settings)
    assert len(results.jobs) == 1
    assert_same(results, run("all.parquet", "data.id=item", *settings))


def test_other_captures_still_part_jobs_and_a_changed_file_is_run_again(command):
    for data in "x*", "xy":
        files(f"in/{data}/@/part.parquet", "model")
    words = "run", "in/{data}/{model}", "-o", "out", "data.by=model"
    assert command(*words)[0] == 0
    first = calsweep.load("out")
    assert first.jobs.select("data", "rows_read").sort("data").rows() == [("x*", 600), ("xy", 600)]
    assert set(first.metrics["model"]) == set(NAMES)
    Path("in/xy/c").rename("in/xy/d")
    command(*words)
    again = calsweep.load("out")
    assert set(again.metrics.filter(data="xy")["model"]) == {"a", "b[1]", "d"}
    assert again.jobs.filter(data="x*")["started"][0] == first.jobs.filter(data="x*")["started"][0]


def test_the_fit_rows_are_joined_alike(write, run):
    for temperature in 1, 3:
        for seed, part in enumerate(["val", "test"]):
            logits, labels = overconfident(3000, seed=seed, temperature=temperature)
            write(f"{part}/{temperature}.parquet", logits=logits, label=labels)
    settings = "data.by=t", "split.fit_path=val/{t}.parquet", "metrics=temperature"
    results = run("test/{t}.parquet", *settings)
    for temperature in 1, 3:
        assert row(results, "temperature", t=temperature)["value"] == pytest.approx(
            temperature, 0.1
        )


def test_files_that_have_the_column_stay_apart(write, run):
    for name in "ab":
        write(f"in/{name}.parquet", **stated(20), model=[name] * 20)
    assert len(run("in/{model}.parquet", "data.by=model").jobs) == 2


def test_runs_that_were_not_joined_are_told_how(run):
    files("in/@.csv", "run")
    assert "slices=run" in warnings_of(run("in/{run}.csv", "sweep=repeats", "data.id=item"))


def test_shards_are_sliced_by_their_file(write, run):
    write("in/a.parquet", **stated(20))
    write("in/more/b.parquet", **stated(30))
    sizes = run("in", "slices=file").metrics.filter(metric="ece", calibrator="none")
    assert sizes["slice", "n"].rows() == [("all", 50), ("a.parquet", 20), ("more/b.parquet", 30)]
    own = run(write(**stated(20), file=["mine"] * 20), "slices=file")
    assert set(own.metrics["slice"]) == {"all", "mine"}


def test_a_fit_is_applied_to_joined_files(run, command):
    files("in/@.csv", "judge")
    run("in/{judge}.csv", "data.by=judge")
    assert command("apply", "out0", "in/{judge}.csv", "-o", "new.parquet")[0] == 0
    assert pl.read_parquet("new.parquet")["judge"].unique().sort().to_list() == NAMES
