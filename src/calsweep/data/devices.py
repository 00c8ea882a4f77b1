"""Which device a job runs on, and with how many threads."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from calsweep.core import machine
from calsweep.core.errors import DeviceError, InputError, OutOfMemoryError, counted
from calsweep.core.lazy import driver, torch
from calsweep.io.read.given import KERNEL_DEVICES

_DRIVER_NODE = Path("/dev/nvidiactl")
_NO_MEMORY = re.compile(r"(can't|cannot) allocate memory|start new thread|bad_alloc", re.IGNORECASE)
_FOR_A_LOOP = (
    "memory_gb does not bound the rows and the units of data.id that an Accumulator keeps. Make "
    "more memory free, or save the rows with calsweep.Writer and run that file"
)


def choose_device(
    name: str, resident: torch.device | None = None, local_rank: int | None = None
) -> torch.device:
    """Choose the job's device. Unless `name` says otherwise, predictions that are `resident` on a
    card stay there, and a machine's ranks take its cards in turn."""
    if name == "cpu":
        return torch.device("cpu")
    card = _card(name, resident, local_rank)
    if card and not obstacle(card):
        return card
    if name == "auto":
        return torch.device("cpu")
    fault = f"{card} cannot be used" if card else "there is no GPU to use"
    why = obstacle(card) if card else why_no_gpu()
    raise InputError(f"device={name}, but {fault}: {why}. Or set device=cpu.")


def _card(name: str, resident: torch.device | None, local_rank: int | None) -> torch.device | None:
    if not (count := driver.gpu_count()):
        return None
    if ":" not in name and local_rank is not None:
        return torch.device("cuda", local_rank % count)
    if ":" not in name:
        on_gpu = resident is not None and resident.type == "cuda"
        return resident if resident and on_gpu else torch.device("cuda", driver.current_gpu())
    index = int(name.partition(":")[2])
    if index >= count:
        raise InputError(f"device={name}, but torch sees {counted(count, 'GPU')}, numbered from 0.")
    return torch.device("cuda", index)


@functools.cache
def obstacle(card: torch.device) -> str | None:
    """Say why the installed libraries cannot run kernels on this card, with the way out."""
    from calsweep.kernels.cuda import program

    try:
        architecture, known = driver.architecture(card), program.architectures()
    except DeviceError as error:
        return str(error).removesuffix(".")
    if architecture not in known:
        return (
            f"NVRTC {program.nvrtc_version()} cannot compile for the {driver.card_name(card)} "
            f"({architecture}). Install a build of torch for a CUDA version that supports it"
        )
    return driver.torchs_obstacle(card)


def on_its_machine(device: torch.device) -> str:
    """Name the device, with a card numbered as it is before CUDA_VISIBLE_DEVICES hides any."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and device.type == "cuda":
        return f"cuda:{visible.split(',')[device.index]}"
    return str(device)


def why_no_gpu() -> str:
    cuda = torch.version.cuda
    if not cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    if _is_hidden():
        return "CUDA_VISIBLE_DEVICES hides every card. Unset it, or ask the scheduler for a GPU"
    return f"torch finds no NVIDIA card with a driver for CUDA {cuda}. See what nvidia-smi says"


def overlooked_gpu(resident: torch.device | None, local_rank: int | None) -> str | None:
    """Say why device=auto has passed over a GPU, if there is one, and that was not by choice."""
    if card := _card("auto", resident, local_rank):
        return obstacle(card)
    is_there = _DRIVER_NODE.exists() or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    return why_no_gpu() if is_there and not _is_hidden() else None


def may_have_gpu() -> bool:
    """Tell without importing torch, which takes seconds, whether there may be a card."""
    return _DRIVER_NODE.exists() and not _is_hidden()


def allowed_threads() -> int:
    """The cores that were given, or fewer by OMP_NUM_THREADS or the caller's setting of torch."""
    by_variable = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(by_variable) if by_variable.isdigit() else machine.cores()
    return min(torch.get_num_threads() if "torch" in sys.modules else threads, machine.cores())


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


@contextlib.contextmanager
def explaining_lack_of_memory(is_of_a_loop: bool = False) -> Iterator[None]:
    """Turn each library's error for a lack of memory, which may have no message, into ours."""
    free = machine.available_memory()
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError, OSError, pa.ArrowException) as error:
        if isinstance(error, torch.OutOfMemoryError):
            where, way_out = "the GPU", "Lower memory_gb, free the card, or set device=cpu"
        elif isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            where = f"the host, of which {free / 1e9:.2g} GB were free when it began"
            way_out = "Raise the limit (ulimit, the container's or Slurm's), or lower memory_gb"
        else:
            raise
        way_out = _FOR_A_LOOP if is_of_a_loop else way_out
        raise OutOfMemoryError(f"The job ran out of memory on {where}. {way_out}.") from error


@contextlib.contextmanager
def torch_as_it_starts() -> Iterator[None]:
    """Set aside the caller's torch modes, which worker threads would not share."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, KERNEL_DEVICES):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def may_have_torch_modes() -> bool:
    """Tell quickly whether there may be a default device, or autocast."""
    has_mode = torch.overrides.has_torch_function_unary(None)
    return bool(has_mode or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))


@contextlib.contextmanager
def within_the_given_cores() -> Iterator[None]:
    """Hold torch and Arrow to the cores that Slurm or a container allows, not the node's."""
    pools = (torch.get_num_threads(), torch.set_num_threads), (pa.cpu_count(), pa.set_cpu_count)
    with contextlib.ExitStack() as afterwards:
        for threads, set_threads in pools:
            if threads > machine.cores():
                set_threads(machine.cores())
                afterwards.callback(set_threads, threads)
        yield
