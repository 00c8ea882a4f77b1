"""What only the CPU back end has: threads, a compile cache, hashes, and code for each CPU."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import reference
from calsweep.kernels import cache, cpu
from calsweep.kernels.cpu import hashing
from calsweep.kernels.interface import Summands
from calsweep.kernels.rows import Predictions, RowKeys


def test_threads_change_no_result(threads):
    torch.manual_seed(0)
    rows = 300_003
    logits, labels = torch.randn(rows, 7), torch.randint(7, (rows,), dtype=torch.int32)
    betas = torch.tensor([[1.0], [0.5]], dtype=torch.float64)
    given = Predictions(logits), RowKeys(labels, models=labels % 2), betas
    summands = Summands([torch.rand(rows)], torch.rand(rows).double(), betas[1])

    def everything(count):
        threads(count)
        return [
            *cpu.score(*given)[:-1],
            *cpu.differentiate(*given),
            cpu.resample_rows(summands, torch.arange(rows), 0, 50),
        ]

    for alone, shared in zip(everything(1), everything(3), strict=True):
        assert_allclose(alone, shared, rtol=1e-11, equal_nan=False)


def test_hashes_match_their_specifications():
    keys = np.array([0, 1, -1, 2**62])
    expected = [(reference.seeded_hash(key, 9) >> 32) * 2048 >> 32 for key in keys]
    assert_array_equal(hashing.hash_into(keys, 9, 2048), expected)
    assert_array_equal(hashing.hash_into(keys[:3].astype(np.int32), 9, 2048), expected[:3])
    # The published test vectors of FNV-1a for "", "a" and "foobar".
    found = hashing.hash_texts(np.frombuffer(b"afoobar", np.uint8).copy(), np.array([0, 0, 1, 7]))
    assert found.view(np.uint64).tolist() == [
        0xCBF29CE484222325,
        0xAF63DC4C8601EC8C,
        0x85944171F73967E8,
    ]


def test_without_a_writable_folder_there_is_no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert cache.folder.__wrapped__().is_relative_to(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert cache.folder.__wrapped__() is None


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize("name", ["x86-64", "x86-64-v3"])
def test_kernels_compiled_for_older_cpus(name, request):
    """SSE2 alone has neither masked loads nor fused multiply-add, and AVX2 has half the lanes."""
    tests = request.path.parent
    chosen = "awkward_shapes and float32 or bad_rows and float32 or test_resample"
    chosen += " or slice_bin and float16"
    older = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""}
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        tests,
        "-k",
        f"cpu- and ({chosen})",
    ]
    finished = subprocess.run(words, env=older, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout
