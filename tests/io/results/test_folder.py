import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import calsweep
from calsweep import InputError
from calsweep.io.results import schema
from calsweep.io.storage.location import Location
from helpers import overconfident, value

LOGITS, LABELS = overconfident(120)


def test_polars_reads_each_table(preds):
    results = calsweep.run(preds, "out")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "bins",
        "calibrators",
        "comparisons",
        "confident_errors",
        "gates",
        "jobs",
        "metrics",
    ]
    for table in *schema.TABLES, "confident_errors":
        frame = pl.read_parquet(f"out/{table}")
        assert frame.equals(getattr(results, table))
        assert frame.equals(getattr(calsweep.load("out"), table))
        assert frame.columns[:2] == ["job", "source"]
        (part,) = Path("out", table).iterdir()
        assert pq.read_schema(part).metadata[b"calsweep.format_version"] == b"1"
    assert results.metrics.schema == {
        **dict.fromkeys(["job", "source", "calibrator"], pl.String),
        "fixed_t": pl.Float64,
        **dict.fromkeys(["slice_by", "slice", "metric", "scheme"], pl.String),
        "bins": pl.Int64,
        "param": pl.Float64,
        "n": pl.Int64,
        **dict.fromkeys(["value", "ci_low", "ci_high", "stderr"], pl.Float64),
    }


def test_a_job_describes_itself(preds, write):
    (job,) = calsweep.run(preds, "out", ["binning.bins=7"]).jobs.to_dicts()
    assert (job["source"], job["status"], job["error"], job["warnings"]) == (
        preds,
        "done",
        None,
        [],
    )
    assert (job["input_kind"], job["target"], job["classes"], job["device"]) == (
        "logits",
        "top",
        5,
        "cpu",
    )
    assert json.loads(job["versions"])["polars"] == pl.__version__
    assert all(job[f"seconds_{stage}"] > 0 for stage in schema.STAGES)

    Path("again.yaml").write_text(job["config"])
    again = calsweep.run(out="again", config="again.yaml")
    assert again.metrics.equals(calsweep.load("out").metrics)
    assert again.jobs["fingerprint"].item() == job["fingerprint"]
    write(logits=LOGITS, label=LABELS)
    assert calsweep.run(preds, "out").jobs["fingerprint"].item() != job["fingerprint"]


def test_without_a_folder_each_run_gets_a_new_one(preds):
    first, second = calsweep.run(preds), calsweep.run([Path(preds)])
    assert first.path.parent == second.path.parent == Path("outputs")
    assert first.path != second.path


def test_a_job_replaces_its_earlier_self_and_says_so(preds, write, command):
    other = write("other.parquet", logits=LOGITS, label=LABELS)
    assert "Replaced" not in command("run", preds, other, preds, "-o", "out")[2]
    assert (
        "Replaced the earlier results of ./preds.parquet"
        in command("run", f"./{preds}", "-o", "out", "sweep=quick")[2]
    )
    assert pl.read_parquet("out/metrics").group_by("source").len().sort("source").rows() == [
        ("./preds.parquet", 6),
        (other, 13),
    ]
    assert pl.read_parquet("out/calibrators")["source"].unique().to_list() == [other]


def test_key_columns(write):
    for step in 10, 2:
        write(
            f"ckpt/a/step_{step}.parquet",
            logits=LOGITS,
            label=LABELS,
            source=["x", "y"] * 60,
            size=np.full(120, 7, np.int16),
        )
    overrides = [
        "data.by=[source,size]",
        "binning.bins=5,10",
        "bootstrap.level=0.9,0.8",
        "binning.scheme=[mass],[width]",
    ]
    results = calsweep.run("ckpt/{size}/step_{step}.parquet", "out", overrides, multirun=True)
    keys = {
        "key_source": pl.String,
        "size": pl.Int16,
        "key_size": pl.String,
        "step": pl.Int64,
        "binning.bins": pl.Int64,
        "bootstrap.level": pl.Float64,
        "binning.scheme": pl.String,
    }
    for table in schema.TABLES:
        assert list(pl.read_parquet(f"out/{table}").schema.items())[2:9] == list(keys.items())
    assert len(results.jobs) == results.jobs["job"].n_unique() == 16
    assert results.jobs.row(0)[1:9] == (
        "ckpt/a/step_2.parquet",
        None,
        None,
        "a",
        2,
        5,
        0.9,
        '["mass"]',
    )
    assert (
        results.metrics.filter(metric="ece")
        .select(pl.col("bins") == pl.col("binning.bins"))
        .to_series()
        .all()
    )


def test_a_folder_holds_one_set_of_key_columns(write):
    for name in "5", "0.5", "last":
        write(f"{name}/p.parquet", logits=LOGITS, label=LABELS, model=[name] * 120)
    write("6/p.parquet", logits=LOGITS, label=LABELS, model=[1] * 120)
    before = calsweep.run("[5]/{name}.parquet", "out", ["data.by=model"]).metrics
    with pytest.raises(InputError, match="key columns 'model', 'name', and this run has 'model'"):
        calsweep.run("5/p.parquet", "out", ["data.by=model"])
    assert calsweep.load("out").metrics.equals(before)
    for out in "out", "new":
        models = calsweep.run("[056l]*/{name}.parquet", out, ["data.by=model"]).metrics["model"]
        assert set(models) == {"5", "0.5", "last", "1"}


def test_later_runs_take_the_types_of_the_folder(write):
    for name in "a_5", "b_0.5", "c_last":
        write(f"{name}.parquet", logits=LOGITS, label=LABELS)
    calsweep.run("c_{step}.parquet", "text")
    assert calsweep.run("a_{step}.parquet", "text").jobs["step"].to_list() == ["last", "5"]
    calsweep.run("b_{step}.parquet", "float")
    assert calsweep.run("a_{step}.parquet", "float").jobs["step"].to_list() == [0.5, 5.0]
    calsweep.run("a_{step}.parquet", "int")
    write("d_7.parquet", logits=LOGITS, label=LABELS)
    with pytest.raises(
        InputError, match=r"b_0.5.parquet: the key column 'step' .* cannot hold 0.5"
    ):
        calsweep.run("?_{step}.parquet", "int")
    assert pl.read_parquet("int/jobs").sort("source").select("step", "status").rows() == [
        (5, "done"),
        (None, "failed"),
        (None, "failed"),
        (7, "done"),
    ]


def test_one_bad_source_costs_its_own_job_alone(write, command):
    Path("a.parquet").write_text("not yet")
    write("b.parquet", logits=LOGITS, label=LABELS, model=[1] * 120)
    status, out, err = command("run", "*.parquet", "-o", "out", "data.by=model")
    assert (
        status,
        "1 job done, 0 skipped as done before, 1 failed" in out,
        "a.parquet: cannot be read" in err,
    ) == (
        2,
        True,
        True,
    )
    jobs = pl.read_parquet("out/jobs").sort("source")
    assert jobs.select("status", pl.col("error").str.head(9)).rows() == [
        ("failed", "a.parquet"),
        ("done", None),
    ]
    assert calsweep.load("out").metrics["source"].unique().to_list() == ["b.parquet"]

    write("a.parquet", logits=LOGITS, label=LABELS, model=[2] * 120)
    assert calsweep.run("a.parquet", "out", ["data.by=model"]).jobs["status"].to_list() == [
        "done",
        "done",
    ]


@pytest.mark.parametrize("tables_written", range(7))
def test_a_failed_write_loses_nothing_and_leaves_no_part(
    tables_written, preds, command, monkeypatch
):
    before, write, calls = calsweep.run(preds, "out"), Location.write, []

    def until_the_disk_is_full(location, content):
        calls.append(location)
        if len(calls) == tables_written + 1:
            write(location, content[:100])
            raise OSError(28, "No space left on device")
        write(location, content)

    monkeypatch.setattr(Location, "write", until_the_disk_is_full)
    status, _, err = command("run", preds, "-o", "out", "binning.bins=3")
    assert (status, "No space left" in err, "Kept the earlier" in err, "Traceback" in err) == (
        1,
        True,
        True,
        False,
    )
    assert pl.read_parquet("out/metrics").equals(before.metrics)
    assert calsweep.load("out").jobs["status"].to_list() == ["done", "failed"]
    assert {path.name for path in Path("out").iterdir()} == {*schema.TABLES, "confident_errors"}


def test_load_passes_over_a_job_that_is_not_whole(preds, write):
    other = write("other.parquet", logits=LOGITS, label=LABELS)
    jobs = calsweep.run([preds, other], "out").jobs
    Path("out/jobs", f"{jobs['job'][1]}.parquet").unlink()
    assert value(calsweep.load("out")) == value(calsweep.run(preds, "alone"))


def test_folders_that_cannot_be_used(preds):
    with pytest.raises(InputError, match="no results here"):
        calsweep.load("out")
    with pytest.raises(InputError, match="not a folder"):
        calsweep.run(preds, f"{preds}/out")
    calsweep.run(preds, "out")
    (part,) = Path("out/jobs").iterdir()
    table = pq.read_table(part)
    for metadata, words in (
        ({b"calsweep.format_version": b"2"}, "format version 2"),
        ({}, "did not write"),
    ):
        pq.write_table(table.replace_schema_metadata(metadata), part)
        with pytest.raises(InputError, match=words):
            calsweep.load("out")
        with pytest.raises(InputError, match=words):
            calsweep.run(preds, "out")


def test_every_part_is_synced_before_any_is_in_place(preds, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda file: synced.append((os.fstat(file).st_ino, os.path.exists("out/metrics"))),
    )
    calsweep.run(preds, "out")
    parts = Path("out").glob("*/*.parquet")
    assert set(synced) == {(part.stat().st_ino, False) for part in parts}
