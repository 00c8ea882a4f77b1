import gc
import itertools

import hypothesis
import pyarrow.parquet as pq
import pytest
import torch

import calsweep
from calsweep import cli
from calsweep.data import devices, passes
from calsweep.engine import pipeline
from calsweep.kernels.cuda import driver
from emulator.gpu import emulated
from helpers import as_table, overconfident

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """The imports leave millions of objects, which every collection of garbage would walk."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_itemcollected(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "hardware" in [*item.fixturenames, parameters.get("gpu"), parameters.get("kernels")]:
        item.add_marker("hardware")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Write columns as Parquet under the working folder, and give the path as it was typed."""

    def write(name="preds.parquet", options=None, **columns):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(as_table(columns), tmp_path / name, **(options or {}))
        return name

    return write


@pytest.fixture
def preds(write):
    logits, labels = overconfident()
    return write(logits=logits, label=labels)


@pytest.fixture
def sources(write):
    """Write this many small sources that differ, and give the glob for them."""

    def sources(count, rows=60):
        for step in range(count):
            logits, labels = overconfident(rows, seed=step)
            write(f"runs/{step}.parquet", logits=logits, label=labels)
        return "runs/{step}.parquet"

    return sources


@pytest.fixture
def folder_of_shards(write):
    for shard in range(12):
        logits, labels = overconfident(100, seed=shard)
        write(f"big/{shard}.parquet", logits=logits, label=labels)
    return "big"


@pytest.fixture
def run():
    """Run into a new folder each time."""
    folders = (f"out{number}" for number in itertools.count())
    return lambda paths, *overrides, **options: calsweep.run(
        paths, next(folders), overrides, **options
    )


@pytest.fixture
def command(capsys):
    """Run the command line, and give its exit status, stdout and stderr."""
    return lambda *words: (cli.main(words), *capsys.readouterr())


@pytest.fixture(autouse=True)
def _no_driver_node(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_DRIVER_NODE", tmp_path / "absent")


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_asked(request, monkeypatch):
    if not {"emulator", "hardware", "gpu", "kernels"} & set(request.fixturenames):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(params=["emulator", "hardware"])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def emulator():
    with emulated() as cards:
        yield cards


@pytest.fixture
def hardware():
    if not driver.gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def no_first_look(monkeypatch):
    """For tests that count a pass's reads: the check for misread input takes one more batch."""
    monkeypatch.setattr(pipeline, "check_reading", lambda *_: {})


@pytest.fixture
def block_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr(passes, "BATCH_BYTES", size)
