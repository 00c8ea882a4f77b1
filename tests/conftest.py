import itertools

import hypothesis
import pyarrow.parquet as pq
import pytest
import torch

import calsweep
from calsweep import cli
from calsweep.read import stream
from helpers import as_table, overconfident

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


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


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def block_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr(stream, "BLOCK_BYTES", size)
