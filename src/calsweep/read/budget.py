"""Whether a job's rows fit in memory, and how much is left to cache batches in."""

import torch

from calsweep import limits, machine
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.kernels.cuda import driver

# What a row takes at the peak, roughly: its keys, and its scores under one calibrator.
_KEY_BYTES, _SCORE_BYTES = 48, 24
_SORTING_BYTES = 128  # on a GPU, where a tally sorts the rows


def cache_budget(name: str, rows: int, config: Config, device: torch.device) -> int:
    """Bytes for cached batches, on the job's device. Refuses rows that do not fit at all."""
    limits.enforce(rows, limits.ROWS, f"{name}: rows", "Run its shards as a glob.")
    calibrators = len(set(config.calibrators) - {"fixed"}) + len(config.temperatures)
    scores = calibrators * _SCORE_BYTES

    def left_of(free: int, row_bytes: int, kind: str, way_out: str) -> int:
        if rows * row_bytes > free:
            raise InputError(
                f"{name}: {rows:,} rows under {calibrators} calibrators need about "
                f"{rows * row_bytes / 1e9:.1f} GB of {kind}, over the limit of the "
                f"{free / 1e9:.1f} GB that are free. Use fewer temperatures, run shards as a glob, "
                f"or {way_out}."
            )
        return free - rows * row_bytes

    on_gpu = device.type == "cuda"
    on_host = _KEY_BYTES + (0 if on_gpu else scores)
    half = left_of(machine.available_memory(), on_host, "memory", "ask for more") // 2
    if on_gpu:
        free = driver.free_memory(device)
        half = left_of(free, _SORTING_BYTES + scores, "GPU memory", "set device=cpu") // 2
    if config.memory_gb == "auto":
        return half
    # A card cannot swap, so there the setting can only lower the budget.
    return min(int(config.memory_gb * 1e9), half) if on_gpu else int(config.memory_gb * 1e9)
