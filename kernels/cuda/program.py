"""A .cu file with its macros set, and its compilation by NVRTC. None of this needs a GPU."""

from pathlib import Path
from typing import Any, NamedTuple

from calsweep.core.errors import DeviceError
from calsweep.kernels import cache

SOURCES = Path(__file__).parent
THREADS = 128  # in every block


class Program(NamedTuple):
    file: str
    macros: tuple[tuple[str, object], ...]

    @classmethod
    def of(cls, file: str, **macros: object) -> "Program":
        return cls(file, tuple({"THREADS": THREADS, **macros}.items()))

    @property
    def options(self) -> list[str]:
        return ["-std=c++17", *(f"-D{name}={value}" for name, value in self.macros)]


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with each kernel's registers and spills


def _nvrtc(name: str, *arguments: object) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, name)(*arguments)
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"NVRTC cannot be loaded ({' '.join(str(error).split())}). It comes with torch's CUDA "
            "builds; beside another, install cuda-bindings and NVRTC of the same CUDA version."
        ) from None
    if status:
        raise DeviceError(f"{name} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def nvrtc_version() -> str:
    return ".".join(map(str, _nvrtc("nvrtcVersion")))


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _nvrtc("nvrtcGetSupportedArchs")]


def _texts(program: Program) -> dict[bytes, bytes]:
    """The source, then every header, by name."""
    files = [SOURCES / program.file, *sorted(SOURCES.glob("*.cuh"))]
    return {file.name.encode(): file.read_bytes() for file in files}


def build(program: Program, architecture: str) -> Compiled:
    """Compile to machine code, which unlike PTX also loads under a driver older than NVRTC."""
    (name, source), *headers = _texts(program).items()
    names, bodies = map(list, zip(*headers, strict=True))
    handle = _nvrtc("nvrtcCreateProgram", source, name, len(headers), bodies, names)

    def output(kind: str, size_of: str) -> bytes:
        buffer = bytearray(_nvrtc(size_of, handle))
        _nvrtc(kind, handle, buffer)
        return bytes(buffer)

    def log() -> str:
        return (
            output("nvrtcGetProgramLog", "nvrtcGetProgramLogSize")
            .rstrip(b"\0")
            .decode(errors="replace")
        )

    options = [*program.options, f"--gpu-architecture={architecture}", "--ptxas-options=-v"]
    try:
        try:
            _nvrtc(
                "nvrtcCompileProgram", handle, len(options), [option.encode() for option in options]
            )
        except DeviceError:
            raise DeviceError(
                f"NVRTC {nvrtc_version()} cannot compile {program.file} for {architecture}: {log()}"
            ) from None
        ptx = output("nvrtcGetPTX", "nvrtcGetPTXSize").rstrip(b"\0").decode()
        return Compiled(output("nvrtcGetCUBIN", "nvrtcGetCUBINSize"), ptx, log())
    finally:
        _nvrtc("nvrtcDestroyProgram", handle)


def cubin(program: Program, architecture: str) -> bytes:
    """Machine code from the cache, which is keyed on all that goes into it, or else built."""
    recipe = _texts(program), program.options, architecture, nvrtc_version()
    if (built := cache.load(recipe)) is None:
        cache.save(recipe, built := build(program, architecture).cubin)
    return built
