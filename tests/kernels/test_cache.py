"""Many processes that start at once, on an install that they may not write to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TYPES = "float16", "float32", "float64"

# Root may write anywhere, so the install is made read-only by a hook. With the word "together",
# no process puts a file in the cache until all are about to, which is when numba's index fails.
SCORE = """
import glob, os, sys, time
install, how, *types = sys.argv[1:]

def hook(event, arguments):
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and os.path.realpath(str(arguments[0])).startswith(install):
        raise PermissionError(arguments[0])
    if event == "os.rename" and how == "together":
        open(f"ready-{os.getpid()}", "w").close()
        while len(glob.glob("ready-*")) < 3:
            time.sleep(0.01)
    if event == "os.rename" and how == "cached":
        sys.exit("compiled again")

sys.addaudithook(hook)
import torch
from calsweep.kernels import cpu, plain
from calsweep.kernels.rows import Predictions, RowKeys
for name in types:
    logits = torch.randn(50, 40).to(getattr(torch, name))
    arguments = Predictions(logits), RowKeys(torch.zeros(50).int()), torch.ones(1, 1).double()
    found, expected = (each.score(*arguments).confidence for each in (cpu, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
"""


def score(how, *types, cache="cache"):
    command = [sys.executable, "-B", "-c", SCORE, str(ROOT.resolve() / "kernels"), how, *types]
    return subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": os.path.abspath(cache)})


@pytest.mark.slow
def test_processes_that_compile_different_variants_at_once():
    assert [each.wait(200) for each in [score("together", name) for name in TYPES]] == [0, 0, 0]
    assert score("cached", *TYPES).wait(200) == 0

    for file in Path("cache").rglob("*.compiled"):
        file.write_bytes(file.read_bytes()[:-9])
    Path("file").touch()
    damaged, nowhere = score("alone", "float32"), score("alone", "float32", cache="file/cache")
    assert (damaged.wait(200), nowhere.wait(200)) == (0, 0)
