"""Calibration sweeps over millions of predictions, with intervals that cover."""

from typing import TYPE_CHECKING, Any

from calsweep.core import forks  # noqa: F401  # it must see a fork that comes before the first call
from calsweep.core.errors import InputError

if TYPE_CHECKING:
    from calsweep.api import (
        Accumulator,
        Results,
        Writer,
        calibrator,
        evaluate,
        leaderboard,
        load,
        plot,
        run,
        table,
    )

__all__ = [
    "Accumulator",
    "InputError",
    "Results",
    "Writer",
    "calibrator",
    "evaluate",
    "leaderboard",
    "load",
    "plot",
    "run",
    "table",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `calsweep --help` must not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'calsweep' has no attribute {name!r}")
    from calsweep import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
