"""Whole jobs on a GPU, emulated or real: the same results, the feed, the choice of device."""

import math
import os
import re
import shutil
import sys
import types

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from scipy.special import expit, softmax

import calsweep
import gpu_check
from calsweep.data import devices
from calsweep.engine.serving import new_columns
from calsweep.kernels import check, cpu
from calsweep.kernels.cuda import driver, program
from emulator import tensors
from helpers import (
    BASIC_METRICS,
    METRICS,
    as_table,
    assert_same,
    assert_same_tables,
    overconfident,
    warnings_of,
)
from speed import gpu as benchmark

GPU = torch.device("cuda", 0)
SMALL = ["bootstrap={resamples:200,buckets:32}", "binning.bins=6"]  # the emulator is slow
ROWS = 240
LOGITS, LABELS = overconfident(ROWS, 5)
KEYS = {
    "w": np.random.default_rng(1).lognormal(size=ROWS),
    "unit": np.arange(ROWS) // 3,
    "model": ["a", "b"] * (ROWS // 2),
    "topic": ["x"] * 100 + ["y"] * (ROWS - 100),
}
BAD = np.where(np.arange(ROWS)[:, None] % 50 == 7, np.nan, LOGITS)
RAGGED = [softmax(row[: max(2, label + 1)]) for row, label in zip(LOGITS, LABELS, strict=True)]

SWEEPS = {
    "everything": (
        {"logits": LOGITS, "label": LABELS, **KEYS},
        [
            "data={weight:w,id:unit,by:model}",
            "slices=topic",
            "temperatures=[0.5,3]",
            "binning.scheme=[width,mass]",
        ],
    ),
    "a split, exactly": (
        {
            "logits": LOGITS.astype(np.float64),
            "label": LABELS,
            "split": ["val", "test", "test"] * (ROWS // 3),
        },
        ["bootstrap.buckets=null", "data.clip=0.001"],
    ),
    "every metric and calibrator": (
        {
            "logits": BAD.astype(float),
            "label": LABELS,
            **KEYS,
            "split": ["val"] * 80 + ["test"] * (ROWS - 80),
        },
        [
            f"metrics=[{','.join(METRICS)}]",
            "calibrators=[none,temperature,vector,platt,histogram]",
            "data={weight:w,invalid:drop,clip:0.001}",
            "slices=model",
            "bootstrap.resamples=20",
        ],
    ),
    "studies and a gate": (
        {"logits": LOGITS, "label": LABELS, **KEYS, "turn": np.arange(ROWS) % 3},
        [
            "studies=[tail,drift,robustness]",
            "data={weight:w,id:unit,condition:turn}",
            "gate.epsilon=0.05",
            "drift.turns=1",
            "bootstrap.resamples=40",
        ],
    ),
    "judges": (
        {"logits": LOGITS, "label": [*LABELS[:200], *[None] * 40], **KEYS, "item": np.arange(ROWS)},
        ["studies=judges", "data={agent:model,id:item}", "gate.epsilon=0.6"],
    ),
    "agents": (
        {
            "logits": LOGITS,
            "label": [*LABELS[:200], *[None] * 40],
            **KEYS,
            "item": np.arange(ROWS) // 6,
            "severity": LABELS % 2,
            "tool": np.arange(ROWS) % 2,
        },
        [
            "studies=[repeats,severity,routing,verification]",
            "data={id:item,agent:tool}",
            "routing.calibrator=temperature",
        ],
    ),
    "abstention": ({"logits": LOGITS, "label": LABELS}, ["studies=abstention"]),
    "sets and a search": (
        {"logits": LOGITS, "label": LABELS, **KEYS},
        ["studies=[conformal,discover]", "discover.columns=[topic,model]", "split.folds=2"],
    ),
    "several labels": ({"logits": LOGITS, "label": LOGITS[::-1] > 0}, ["data.multilabel=true"]),
    "shares": ({"logits": LOGITS[:, 0], "label": LABELS / 4}, ["data.fractional=true"]),
    "many classes": (
        dict(zip(("logits", "label"), overconfident(40, 1500, dtype=np.float16), strict=True)),
        ["split.folds=2"],
    ),
    "dropped rows": (
        {"logits": BAD, "label": np.where(np.arange(ROWS) == 3, 9, LABELS)},
        ["data.invalid=drop"],
    ),
    "ragged probabilities": ({"probs": RAGGED, "label": LABELS}, ["data.clip=0.001"]),
    "rounded probabilities": (
        {"probs": softmax(LOGITS.astype(float), axis=1).round(2), "label": LABELS},
        [],
    ),
    "binary logits": ({"logits": LOGITS[:, 0], "label": LABELS == 0}, []),
    "percent": (
        {"confidence": (100 * expit(LOGITS[:, 0] / 4)).round(), "correct": LABELS == 0},
        ["data.scale=[0,100]"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_sweeps_match_the_cpu(name, gpu, write, run, block_bytes, threads):
    block_bytes(40_000 if name == "many classes" else 600)
    threads(3)
    columns, overrides = SWEEPS[name]
    path = write(options={"row_group_size": 100}, **columns)
    on_gpu, on_cpu = (
        run(path, BASIC_METRICS, *SMALL, *overrides, f"device={each}") for each in ("auto", "cpu")
    )
    assert (on_gpu.jobs["device"].item(), on_cpu.jobs["device"].item()) == ("cuda:0", "cpu")
    assert_same(on_gpu, on_cpu, 2e-5)
    assert on_gpu.jobs.select("^rows_.*$", "warnings").equals(
        on_cpu.jobs.select("^rows_.*$", "warnings")
    )


def test_threads_and_the_cache_change_no_bit(gpu, write, run, block_bytes, threads):
    """Batches do, in the last place: a row's alignment decides which thread adds which logit."""
    logits, labels = overconfident(90, 70)
    path, settings = write(logits=logits, label=labels), [*SMALL, "split.folds=2", "device=cuda"]
    in_one_batch = run(path, *settings)
    block_bytes(1500)
    threads(1)
    first = run(path, *settings)
    threads(3)
    assert_same(run(path, *settings, "memory_gb=0"), first, 0)
    assert_same(in_one_batch, first, 1e-6)


def test_local_workers_share_a_real_card(hardware, sources, run):
    glob = sources(3)
    spread = run(glob, "cluster=local", "cluster.workers=2")
    assert spread.jobs["device"].to_list() == ["cuda:0"] * 3
    assert_same_tables(spread.path, run(glob).path)  # as jobs start in any order


def test_work_queued_on_the_callers_real_stream_comes_first(hardware):
    logits, labels = torch.from_numpy(LOGITS).to(GPU), torch.from_numpy(LABELS).to(GPU)
    expected, late = calsweep.evaluate(logits, labels, SMALL), torch.full_like(logits, math.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        torch.cuda._sleep(2_000_000_000)  # cycles
        assert_same(calsweep.evaluate(late.copy_(logits), labels, SMALL), expected, 0)


@pytest.mark.parametrize("calibrators", ["none", "temperature"])
def test_the_first_bad_row_is_named_and_no_table_is_left(
    calibrators, gpu, write, command, block_bytes, threads
):
    block_bytes(600)
    threads(3)
    path = write(
        logits=np.r_[LOGITS, BAD], label=np.r_[LABELS, LABELS], options={"row_group_size": 100}
    )
    status, _, err = command("run", path, "-o", "out", *SMALL, f"calibrators={calibrators}")
    assert status == 2
    assert re.search(r"preds.parquet, column 'logits', row 247 .*NaN", err)
    assert not os.path.exists("out/metrics")


def test_a_fit_source(gpu, preds, write, run):
    settings = (
        *SMALL,
        f"split.fit_path={write('val.parquet', logits=LOGITS.astype(np.float16), label=LABELS)}",
    )
    assert_same(run(preds, *settings, "device=cuda"), run(preds, *settings, "device=cpu"), 2e-5)


def test_tensors_on_the_gpu_are_evaluated_in_place(gpu, monkeypatch):
    logits, labels = torch.from_numpy(LOGITS).bfloat16(), torch.from_numpy(LABELS)
    expected, resident = calsweep.evaluate(logits, labels, [*SMALL, "device=cpu"]), logits.to(GPU)
    check.require_sound(GPU, torch.bfloat16, 5)
    launch, pointers = driver.launch, set()

    def spy(device, source, kernel, grid, values):
        pointers.update([values[0].value] * (kernel in ("score", "temperature")))
        launch(device, source, kernel, grid, values)

    monkeypatch.setattr(driver, "launch", spy)
    assert_same(calsweep.evaluate(resident, labels.to(GPU), SMALL), expected, 2e-5)
    assert pointers == {resident.data_ptr()}
    assert torch.equal(resident.cpu(), logits)
    assert_same(calsweep.evaluate(resident, labels, [*SMALL, "device=cpu"]), expected)


def test_a_job_stays_on_its_card_and_on_the_callers_stream(
    emulator, preds, run, block_bytes, threads
):
    block_bytes(600)
    threads(3)
    second = torch.device("cuda", 1)
    with torch.cuda.stream(stream := torch.cuda.Stream(second)):
        assert run(preds, *SMALL, "device=cuda:1").jobs["device"].item() == "cuda:1"
        resident = torch.from_numpy(LOGITS).to(second)
        assert calsweep.evaluate(resident, LABELS, SMALL).jobs["device"].item() == "cuda:1"
    assert {launch.stream for launch in emulator.launches} == {stream}


def test_the_emulator_has_cudas_arithmetic(emulator):
    seventy = torch.tensor([70.0], dtype=torch.float64).to(GPU)
    assert (seventy / 100).item() == 70 * (1 / 100) != 0.7
    with pytest.raises(RuntimeError, match="atomics"):
        seventy.index_add_(0, torch.tensor([0]).to(GPU), seventy)


@pytest.mark.parametrize("closed", ["left", "right"])
@pytest.mark.parametrize(
    ("columns", "setting"),
    [
        ({"confidence": np.arange(101.0)}, "data.scale=[0,100]"),
        ({"confidence": np.arange(1, 12)}, "data.scale=[1,11]"),
        ({"probs": np.arange(101, dtype=np.float16)}, "data={scale:[0,100],target:top}"),
        ({"probs": np.array([[n, 10 - n, 0] for n in range(11)])}, "data.normalize=true"),
        ({"logits": np.where(np.tri(10), 0, -np.inf)[1:].astype("f4")}, "temperatures=3"),
    ],
)
def test_values_on_an_edge_fall_into_the_cpus_bins(gpu, columns, setting, closed):
    ((name, values),) = columns.items()
    table = as_table(
        columns | {"correct" if name == "confidence" else "label": np.arange(len(values)) % 2}
    )
    settings = [
        setting,
        "binning.bins=10",
        f"binning.closed={closed}",
        "bootstrap.resamples=0",
        "calibrators=[none,isotonic,histogram]",
    ]
    on_card, on_host = (
        calsweep.evaluate(data=table, overrides=[*settings, f"device={name}"])
        for name in ("cuda", "cpu")
    )
    assert on_card.bins["n"].equals(on_host.bins["n"])


def without_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)


def too_old_for_nvrtc(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (3, 0))


def too_old_for_torch(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(driver, "torch", types.SimpleNamespace(**vars(torch) | {"ones": refuse}))


@pytest.mark.parametrize(
    ("spoil", "way_out"),
    [
        (without_bindings, "install cuda-bindings"),
        (too_old_for_nvrtc, "cannot compile for the Emulated (sm_30). Install"),
        (too_old_for_torch, "has no code for the Emulated"),
    ],
)
def test_a_card_that_the_libraries_cannot_use(
    spoil, way_out, emulator, preds, command, monkeypatch
):
    spoil(monkeypatch)
    status, _, err = command("run", preds, "-o", "out")
    assert (status, "Ran on the CPU" in err, way_out in err) == (0, True, True)
    assert calsweep.load("out").jobs["device"].item() == "cpu"
    status, _, err = command("run", preds, "device=cuda")
    assert (status, way_out in err) == (2, True)
    meter = calsweep.Accumulator()
    with pytest.warns(UserWarning, match="copied to the CPU"):
        meter.update(*(torch.from_numpy(each).to(GPU) for each in overconfident(50, 40)))
    assert meter.compute().jobs["rows_read"].item() == 50


def uploads_arrive():
    uploader, blocks = driver.Uploader(GPU), [torch.rand(size, 3) for size in (50, 50, 20, 90)]
    back = driver.download([uploader.upload(block) for block in blocks])
    return all(torch.equal(*pair) for pair in zip(back, blocks, strict=True))


def test_uploads_arrive(gpu):
    assert uploads_arrive()


def test_uploads_without_their_guards_are_caught(emulator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensors.Stream, "wait_event", lambda *_: None)
        assert not uploads_arrive()
    with monkeypatch.context() as patch:
        patch.setattr(tensors.Event, "synchronize", lambda _: None)
        assert not uploads_arrive()
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        unrecorded = torch.ones(1, device=GPU)
    with pytest.raises(RuntimeError, match="not recorded"):
        unrecorded + 1


@pytest.fixture
def faulty(emulator, tmp_path):
    emulator.sources = shutil.copytree(program.SOURCES, tmp_path / "cuda")
    source = emulator.sources / "score.cu"
    source.write_text(source.read_text().replace("1 - 2 * label_share", "1 - label_share"))


def test_a_run_does_not_trust_a_faulty_gpu(faulty, preds, command, tmp_path):
    status, out, err = command("run", preds, "-o", "out")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "the sum_scores kernel differs from the CPU's" in err
    assert os.listdir(tmp_path / "out") == ["jobs"]


def test_the_doctor_finds_a_faulty_gpu(faulty, command, monkeypatch):
    monkeypatch.setattr(check.check, "__defaults__", ([2], True))
    monkeypatch.setattr("calsweep.cli.doctor.DTYPES", [torch.float32])
    status, out, _ = command("doctor")
    assert status == 1
    assert "cuda:1: Emulated, sm_90" in out
    failed = [line.split()[0] for line in out.splitlines() if "FAILED on" in line]
    assert failed == ["sum_scores", "score"] * 2


def test_the_doctor_on_real_cards(hardware, command):
    status, out, _ = command("doctor")
    assert (status, "cuda:0" in out) == (0, True), out


def test_the_doctor_without_a_gpu(command, monkeypatch):
    status, out, _ = command("doctor")
    assert (
        status,
        out.count("  ok\n"),
        "No GPU: " in out,
        torch.__version__.partition("+")[0] in out,
    ) == (
        0,
        11,
        True,
        True,
    )
    monkeypatch.setattr(cpu, "add_columns", lambda *_: None)
    status, out, _ = command("doctor")
    assert (status, out.count("  ok\n")) == (1, 10)


@pytest.mark.parametrize(
    ("built_for", "visible", "reason"),
    [
        (None, None, "built without CUDA"),
        ("13.0", "", "CUDA_VISIBLE_DEVICES"),
        ("13.0", None, "nvidia-smi"),
    ],
)
def test_asking_for_a_gpu_that_is_not_there(
    built_for, visible, reason, preds, command, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    status, out, err = command("run", preds, "device=cuda")
    assert (status, out, reason in err) == (2, "", True)


def test_asking_for_a_card_beyond_the_last(emulator, preds, command):
    status, _, err = command("run", preds, "device=cuda:2")
    assert (status, "sees 2 GPUs" in err) == (2, True)


def test_a_card_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    table = as_table({"logits": LOGITS, "label": LABELS})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_DRIVER_NODE", tmp_path)
    assert "Ran on the CPU" in warnings_of(calsweep.evaluate(data=table))
    assert not warnings_of(calsweep.evaluate(data=table, overrides=["device=cpu"]))


@pytest.mark.slow
def test_the_benchmark_runs(emulator, monkeypatch, capsys):
    """At a toy size and with a made-up clock, as most machines have no card to run it on."""
    clock = dict.fromkeys(["record", "synchronize"], lambda: None) | {"elapsed_time": lambda _: 1.0}
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: types.SimpleNamespace(**clock))
    monkeypatch.setattr(
        benchmark, "SHAPES", {(1000, torch.float32): 400_000, (10, torch.bfloat16): 10**6}
    )
    monkeypatch.setattr(benchmark, "DTYPES", [torch.float32])
    monkeypatch.setattr(benchmark, "REPEATS", 1)
    monkeypatch.setattr(benchmark, "RESAMPLES", 50)
    assert benchmark.main(["--scale", "0.00002"]) == gpu_check.MISSED
    assert "MISSED scores / copy: 0.5 " in capsys.readouterr().out


def test_the_check_of_a_card_sums_up_each_step(emulator, monkeypatch, capsys):
    def step(code):
        return gpu_check.Step((sys.executable, "-c", f"print('a\\nsum'); exit({code})"), "^s.*")

    monkeypatch.setattr(gpu_check, "STEPS", {"bad": step(1), "good": step(0)})
    assert (gpu_check.main(["good"]), gpu_check.main([])) == (0, 1)
    summary = r"bad: FAILED, see \S+bad.log .*\n    sum\ngood: ok .*\n    sum\n$"
    assert re.search(summary, capsys.readouterr().out)


def test_the_check_of_a_card_does_not_pass_without_one():
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])


@pytest.mark.parametrize("calibrator", ["temperature", "isotonic"])
def test_apply_matches_the_cpu(calibrator, gpu, write, command, monkeypatch):
    path = write(logits=LOGITS, label=LABELS, model=KEYS["model"])
    settings = [f"calibrators={calibrator}", "studies=conformal", "data.by=model", "device=cpu"]
    calsweep.run(path, "out", [*settings, "bootstrap.resamples=0"])
    new, serve, seen = (
        write("new.parquet", logits=BAD, model=KEYS["model"]),
        new_columns.serve_each,
        [],
    )
    monkeypatch.setattr(
        new_columns, "serve_each", lambda *given: seen.append(given[4].device) or serve(*given)
    )
    for device in "cuda", "cpu":
        words = "-o", f"{device}.parquet", "data.invalid=drop", f"device={device}"
        assert command("apply", "out", new, *words)[0] == 0
    assert [device.type for device in seen] == ["cuda", "cpu"]
    # An isotonic curve is steep in places: the last bit of a logit can move it by 1e-5.
    tolerance = 1e-4 if calibrator == "isotonic" else 1e-8
    served = (pl.read_parquet(f"{device}.parquet") for device in ("cuda", "cpu"))
    assert_frame_equal(*served, abs_tol=tolerance)
