"""Which device a job runs on, and with how many threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from calsweep import machine
from calsweep.errors import InputError, counted
from calsweep.lazy import driver, torch

_DRIVER_NODE = Path("/dev/nvidiactl")


def choose_device(
    name: str, resident: torch.device | None = None, local_rank: int | None = None
) -> torch.device:
    """Unless `name` says otherwise, predictions that are `resident` on a card stay there, and a
    machine's ranks take its cards in turn."""
    if name == "cpu" or (name == "auto" and not driver.gpu_count()):
        return torch.device("cpu")
    if not (count := driver.gpu_count()):
        raise InputError(
            f"device={name}, but there is no GPU to use: {why_no_gpu()}. Or set device=cpu."
        )
    if ":" not in name and local_rank is not None:
        return torch.device("cuda", local_rank % count)
    if ":" not in name:
        on_gpu = resident is not None and resident.type == "cuda"
        return resident if resident and on_gpu else torch.device("cuda", driver.current_gpu())
    if (index := int(name.partition(":")[2])) >= count:
        raise InputError(f"device={name}, but torch sees {counted(count, 'GPU')}, numbered from 0.")
    return torch.device("cuda", index)


def on_its_machine(device: torch.device) -> str:
    """Its name, with a card numbered as it is before CUDA_VISIBLE_DEVICES hides any."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_renumbered = visible and device.type == "cuda"
    return f"cuda:{str(visible).split(',')[device.index]}" if is_renumbered else str(device)


def why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    if _is_hidden():
        return "CUDA_VISIBLE_DEVICES hides every card. Unset it, or ask the scheduler for a GPU"
    return (
        f"torch finds no NVIDIA card with a driver for CUDA {torch.version.cuda}. See what "
        "nvidia-smi says"
    )


def overlooked_gpu() -> bool:
    """Whether there is a GPU here that torch cannot use, and not by choice."""
    is_there = _DRIVER_NODE.exists() or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    return is_there and not driver.gpu_count() and not _is_hidden()


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


@contextlib.contextmanager
def torch_as_it_starts() -> Iterator[None]:
    """A caller's modes belong to its own thread, and worker threads would not share them."""
    on_host = torch.get_default_device().type == "cpu"
    with torch.inference_mode(False), contextlib.nullcontext() if on_host else torch.device("cpu"):
        yield


@contextlib.contextmanager
def within_the_given_cores() -> Iterator[None]:
    """torch and Arrow count the node's cores, whatever Slurm or a container allows."""
    pools = (torch.get_num_threads(), torch.set_num_threads), (pa.cpu_count(), pa.set_cpu_count)
    with contextlib.ExitStack() as afterwards:
        for threads, set_threads in pools:
            if threads > (cores := machine.cores()):
                set_threads(cores)
                afterwards.callback(set_threads, threads)
        yield
