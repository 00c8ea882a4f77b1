"""Build a program for the CPU with g++, and run its kernels in a process of their own."""

import atexit
import ctypes
import functools
import hashlib
import platform
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
AVAILABLE = bool(shutil.which("g++")) and (platform.system(), platform.machine()) == (
    "Linux",
    "x86_64",
)
ASCENDING, DESCENDING, SHUFFLED = 0, 1, 7

_FLAGS = [
    "-std=c++17",
    "-O1",
    "-g1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-Wall",
    "-Werror",
    "-Wno-unknown-pragmas",
]
_FLAGS += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    "signed char": torch.int8,
    "int": torch.int32,
    "long long int": torch.int64,
    "bool": torch.bool,
}
_TAIL_BYTES = 1 << 22
_ONE_AT_A_TIME = threading.Lock()  # launches copy their buffers in and out, and may share tables


class KernelFault(Exception):
    """A sanitiser or the emulator stopped a kernel."""


def _gcc(*words, source=None):
    done = subprocess.run(
        ["g++", *_FLAGS, *words], input=source, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def _built(source, *words):
    """Compile, unless the very same has been compiled before."""
    path = BUILDS / hashlib.sha256(repr((source, words, _FLAGS)).encode()).hexdigest()[:24]
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as aside:
            _gcc(
                "-x",
                "c++-cpp-output",
                "-",
                "-x",
                "none",
                *words,
                "-o",
                f"{aside}/out",
                source=source,
            )
            Path(aside, "out").replace(path)
    return path


@functools.cache
def _runtime():
    return _built(_gcc("-E", str(HERE / "runtime.cpp")), "-c")


class Card:
    """The kernels of one program, from the .cu files in `sources`."""

    def __init__(self, program, sources):
        self._process = None
        source = _gcc(
            "-E",
            *program.options,
            "-include",
            str(HERE / "cuda.h"),
            "-x",
            "c++",
            str(sources / program.file),
        )
        names = re.findall(r'extern "C"\s+void\s+(\w+)\(', source)
        entries = "".join(
            f'{{"{name}", Entry<{name}>::signature(), Entry<{name}>::call}}, ' for name in names
        )
        self._executable = _built(
            f"{source}\nconst Kernel kernels[] = {{{entries}{{}}}};\n", str(_runtime())
        )
        self._start()
        atexit.register(self.stop)

    def _start(self):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=4"
        }
        self._process = subprocess.Popen([self._executable], env=options, **pipes)
        self.parameters = {}
        while line := self._process.stdout.readline().decode().strip():
            self.parameters[line.split()[0]] = re.search(r"Parameters = \{(.*?)\}", line)[1].split(
                ", "
            )
        assert self.parameters, self.stop()  # the sanitiser cannot start under `ulimit -v`

    def stop(self):
        process, self._process = self._process, None
        return process.communicate()[1].decode(errors="replace") if process else ""

    def run(self, kernel, grid, threads, arguments, order, last_blocks=None):
        """With `last_blocks`, only that many run, on the ends of the tensors."""
        first = max(0, grid[0] - last_blocks) if last_blocks else 0
        message = [
            _numbers(
                list(self.parameters).index(kernel), first, *grid, threads, order, len(arguments)
            )
        ]
        written = []
        for parameter, argument in zip(self.parameters[kernel], arguments, strict=True):
            if not isinstance(argument, torch.Tensor):
                assert parameter.endswith("*") == (argument is None), (kernel, parameter, argument)
                message.append(_numbers(0, argument or 0))
                continue
            assert _DTYPES[parameter.removeprefix("const ").removesuffix("*")] == argument.dtype, (
                kernel,
                parameter,
            )
            skipped = max(0, argument.nbytes - _TAIL_BYTES) // 16 * 16 if last_blocks else 0
            data, is_written = _bytes_of(argument)[skipped:], not parameter.startswith("const ")
            message += [_numbers(1, argument.data_ptr() % 16, skipped, len(data), is_written), data]
            written += [data] * is_written
        with _ONE_AT_A_TIME:
            if not self._process:
                self._start()
            self._process.stdin.write(b"".join(message))
            self._process.stdin.flush()
            for data in written:
                self._process.stdout.readinto(data)
            if self._process.stdout.read(1) != b".":
                raise KernelFault(self.stop())


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _bytes_of(tensor):
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
