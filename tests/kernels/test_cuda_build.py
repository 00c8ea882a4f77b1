"""What NVRTC makes of the kernels, and what reaches the driver. No GPU is needed."""

import ctypes
import ctypes.util
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calsweep.core.errors import DeviceError
from calsweep.kernels import cache, check
from calsweep.kernels.cuda import driver, program, softmax
from calsweep.kernels.cuda.resample import PROGRAM as RESAMPLE
from calsweep.kernels.cuda.tables import PROGRAM as SUMS
from calsweep.kernels.cuda.tally import PROGRAM as TALLY
from emulator import card

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

WALKS = [
    softmax.program_of(kernel, dtype, mapping)
    for kernel in ("score", "temperature")
    for dtype in softmax.DTYPES
    for mapping in softmax.MAPPINGS
]
PROGRAMS = [TALLY, SUMS, RESAMPLE, *WALKS, *map(softmax.sketch_program, softmax.DTYPES)]


@functools.cache
def built(architecture):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = pool.map(lambda each: program.build(each, architecture), PROGRAMS)
        return dict(zip(PROGRAMS, builds, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_every_variant_builds_without_spills(architecture):
    for source, (cubin, ptx, log) in built(architecture).items():
        usage = re.findall(
            r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log
        )
        assert len(usage) >= ptx.count(".entry ") > 0, source
        assert set(usage) == {("0", "0", "0")}, (source, log)
        assert "warning" not in log, log
        assert cubin.startswith(b"\x7fELF")


@pytest.mark.slow
def test_loads_are_of_16_bytes_and_atomics_are_on_integers():
    for source, (_, ptx, _) in built("sm_90").items():
        mapping = dict(source.macros).get("MAPPING")
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx), source
        if mapping not in (None, "binary_rows", "merged_chunks"):
            assert re.search(r"ld\.global\S*\.(v4\.[ubf]32|v2\.[ubf]64)", ptx), source
        if source not in (RESAMPLE, SUMS) and mapping not in ("binary_rows", "narrow_rows"):
            assert "shfl.sync.bfly" in ptx, source


@pytest.mark.slow
def test_launchers_pass_what_the_ptx_declares(emulator, monkeypatch):
    """The doctor's problems reach every kernel of every variant. The emulator checks pointees."""
    launch, launched = driver.launch, set()

    def checked(device, source, kernel, grid, values):
        declared = re.search(
            rf"\.entry {kernel}\((.*?)\)\s*\.maxntid (\d+)", built("sm_90")[source].ptx, re.S
        )
        kinds = re.findall(r"\.param \.([a-z])(\d+)", declared[1])
        assert [int(bits) for _, bits in kinds] == [8 * ctypes.sizeof(value) for value in values]
        assert {kind for kind, _ in kinds} <= set("usb")
        assert int(declared[2]) == program.THREADS
        launched.add((source, kernel))
        launch(device, source, kernel, grid, values)

    monkeypatch.setattr(driver, "launch", checked)
    assert all(finding.holds for finding in check.check(torch.device("cuda", 0), softmax.DTYPES))
    entries = {
        (source, name)
        for source, (_, ptx, _) in built("sm_90").items()
        for name in re.findall(r"\.entry (\w+)", ptx)
    }
    assert launched == entries


def test_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    builds, build = [], program.build
    monkeypatch.setattr(program, "build", lambda *recipe: builds.append(recipe) or build(*recipe))
    first = program.cubin(TALLY, "sm_80")
    (stored,) = tmp_path.iterdir()
    assert (program.cubin(TALLY, "sm_80"), len(builds)) == (first, 1)
    stored.write_bytes(stored.read_bytes()[:1000])
    assert (program.cubin(TALLY, "sm_80"), len(builds)) == (first, 2)
    assert program.cubin(TALLY, "sm_90") != first
    monkeypatch.setattr(cache, "folder", lambda: None)
    assert (program.cubin(TALLY, "sm_80"), len(builds)) == (first, 4)


def test_a_card_that_nvrtc_does_not_know():
    with pytest.raises(DeviceError, match=r"cannot compile tally\.cu for sm_20: .*architecture"):
        program.build(TALLY, "sm_20")


def test_without_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match="NVRTC cannot be loaded"):
        program.build(TALLY, "sm_80")


THROUGH_THE_BINDINGS = """
import ctypes, sys, types, torch
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
from calsweep.kernels.cuda import driver
from calsweep.kernels.cuda.resample import PROGRAM
torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=stream)
torch.cuda.get_device_capability = lambda _: (9, 0)
values = [ctypes.c_void_p(2**47), ctypes.c_int64(2**62), ctypes.c_int64(-5), ctypes.c_void_p(None)]
for stream, kernel in (0, "draw"), (2**46, "draw"), (0, "absent"):
    driver.launch(torch.device("cuda", 1), PROGRAM, kernel, (2**31 - 1, 8, 2), values)
"""


@pytest.mark.skipif(not card.AVAILABLE, reason="needs g++")
@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a real driver")
def test_what_nvidias_own_bindings_hand_to_the_driver(tmp_path):
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        [
            "g++",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library.name}",
            "-o",
            library,
            card.HERE / "libcuda.cpp",
        ],
        check=True,
    )
    done = subprocess.run(
        [sys.executable, "-c", THROUGH_THE_BINDINGS, library],
        capture_output=True,
        text=True,
        check=False,
    )
    launch = f"launch 201 grid {2**31 - 1} 8 2 block 128 1 1 shared 0 stream %d extra 0"
    launch += f" with {2**47} {2**62} -5 0"
    assert done.stdout.splitlines() == [
        *["push 101", "load ELF", launch % 0, "pop"],
        *["push 101", launch % 2**46, "pop"],
        *["push 101", "pop"],
    ], done.stderr
    assert "answered cuModuleGetFunction with CUDA_ERROR_NOT_FOUND" in done.stderr
