"""What a study is given, and the steps in which it may take part."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.findings import Findings
from calsweep.fit.calibrators import Calibrators
from calsweep.gate.rules import Rule
from calsweep.metrics.estimate import Readings
from calsweep.monitor import Monitor
from calsweep.read.coded import texts
from calsweep.read.dataset import Dataset
from calsweep.score import Calibrator, Rows
from calsweep.slices import Slice, joined
from calsweep.tally import Tallier


def setting(default: Any, meaning: str) -> Any:
    """A key under the study's name, as `calsweep run --defaults` shows it."""
    return dataclasses.field(
        default_factory=lambda: copy.copy(default), metadata={"meaning": meaning}
    )


class Context(NamedTuple):
    dataset: Dataset
    fits: Calibrators | None
    rows: Rows
    config: Config
    monitor: Monitor


class Study:
    @dataclass
    class Settings:
        pass

    columns: ClassVar[dict[str, str]] = {}  # the keys under `data` that it reads, and their meaning
    unit: ClassVar[str | None] = None  # what data.id must name, if it is needed
    metrics: ClassVar[tuple[str, ...]] = ()  # those that can be gated
    headline: ClassVar[str | None] = None  # what the terminal shows of it for several models

    def __init__(self, context: Context) -> None:
        self.dataset, self.fits, self.rows, self.config, self.monitor = context

    @classmethod
    def prepare(cls, config: Config) -> None:
        """Before any job: refuse settings that cannot work, and add what it needs of the sweep."""

    def alarms(self) -> list[Rule]:
        return []

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> Readings:
        """The figures of one slice. The gate may ask again, with another tallier."""
        return {}

    def note(self, tallier: Tallier, each: Slice, calibrator: Calibrator, found: Readings) -> None:
        """Sees every figure of each slice, once."""

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        """After the last slice."""

    def ids(self, rows: npt.NDArray[np.int32]) -> npt.NDArray[np.object_]:
        """The data.id of these rows of the source, as text."""
        columns = self.dataset.to_evaluate.predictions.source.read(self.config.data.id or [])
        parts = [texts(each.take(rows).combine_chunks()).to_pylist() for each in columns.values()]
        return np.array([joined(names) for names in zip(*parts, strict=True)], object)

    def in_order(self, key: str, places: Sequence[float]) -> tuple[npt.NDArray[np.float64], Tensor]:
        """Given the place of each value of data.<key>: the distinct places, and each row's among
        them."""
        column = getattr(self.config.data, key)
        codes, _ = self.rows.keys.slices[column]
        used = np.bincount(codes, minlength=len(places)) > 0
        levels = np.unique(np.asarray(places, float)[used])
        where = f"{self.rows.source}, column {column!r}"
        if not np.isfinite(levels).all():
            raise InputError(f"{where}: data.{key} must be finite. Mend its rows.")
        draws = max(self.config.bootstrap.resamples, self.config.bootstrap.buckets or 0, 1)
        most = min(limits.LEVELS, limits.BIN_REPLICATES // draws)
        limits.enforce(len(levels), most, f"{where}: values", "Group them into fewer.")
        numbered = levels.searchsorted(places).astype(np.int32).take(codes)
        return levels, torch.from_numpy(numbered).to(self.rows.uncalibrated.device)


def as_numbers(values: pa.Array) -> list[float]:
    """As they are printed, so that float32 0.3 is 0.3."""
    return list(texts(values).cast(pa.float64()).to_numpy(zero_copy_only=False))


def require(holds: bool, key: str, demand: str) -> None:
    if not holds:
        raise InputError(f"{key} must {demand}.")
