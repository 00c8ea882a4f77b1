"""What a study is given, and the steps in which it may take part."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from calsweep import limits
from calsweep.config.schema import Bootstrap, Config, Content, Use
from calsweep.errors import InputError
from calsweep.fit.calibrators import Calibrators
from calsweep.gate.findings import Findings
from calsweep.gate.rules import Rule
from calsweep.grouping.bootstrap import Floats
from calsweep.grouping.slices import Slice, each_slice, joined
from calsweep.metrics.estimate import Better, MetricValue, MetricValues
from calsweep.monitor import Monitor
from calsweep.read import types
from calsweep.read.coded import texts
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.read.layout import require_column
from calsweep.score import Calibrator, Rows
from calsweep.tally import Tallier


def setting(default: Any, meaning: str) -> Any:
    """A key under the study's name, as `calsweep run --defaults` shows it."""
    return dataclasses.field(
        default_factory=lambda: copy.copy(default), metadata={"meaning": meaning}
    )


class Column(NamedTuple):
    """A key under `data`. `auto` is the column of the key's name, if the source has it."""

    default: str | list[str]
    meaning: str
    use: Use = "name"


class Context(NamedTuple):
    dataset: Dataset
    fits: Calibrators | None
    rows: Rows
    config: Config
    monitor: Monitor
    slices: int  # how many there are
    temperatures: dict[int, MetricValue]  # by model


class Study:
    @dataclass
    class Settings:
        pass

    columns: ClassVar[dict[str, Column]] = {}  # the keys under `data` that it brings
    required: ClassVar[tuple[str, ...]] = ()  # the keys whose columns are read with the slices'
    optional: ClassVar[tuple[str, ...]] = ()  # the same, if the source has them
    borrows: ClassVar[tuple[str, ...]] = ()  # keys of other studies, whose columns it reads itself
    needs: ClassVar[Content] = "confidence"
    unit: ClassVar[str | None] = None  # what data.id must name, if it is needed
    metrics: ClassVar[tuple[str, ...]] = ()  # those that can be gated
    joint: ClassVar[tuple[str, ...]] = ()  # those of them that belong to no single model
    compared: ClassVar[dict[str, Better]] = {}  # those that `read` gives and models are paired on
    highlights: ClassVar[tuple[str, ...]] = ()  # what the terminal shows for several models
    replaces: tuple[str, ...] = ()  # the usual metrics that it gives itself

    def __init__(self, context: Context) -> None:
        self.dataset, self.fits, self.rows, self.config, self.monitor, *_ = context
        self.source = self.dataset.to_evaluate.predictions.source

    @classmethod
    def prepare(cls, config: Config) -> None:
        """Before any job: refuse settings that cannot work, and add what it needs of the sweep."""

    def alarms(self) -> list[Rule]:
        return []

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        """The figures of one slice. The gate may ask again, with another tallier."""
        return {}

    def note(
        self, tallier: Tallier, each: Slice, calibrator: Calibrator, found: MetricValues
    ) -> None:
        """Sees every figure of each slice, once."""

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        """After the last slice."""

    def report(
        self,
        findings: Findings,
        tallier: Tallier,
        keys: Keys,
        read: Callable[[Tallier, Slice, Calibrator], MetricValues],
        only: Calibrator | None = None,
    ) -> None:
        """Figures for the slices of more rows than were scored, under each calibrator.

        Those that are given under `only` one bind the gate whichever it has chosen.
        """

        def reread(
            each: Slice, calibrator: Calibrator, _: str, settings: Bootstrap
        ) -> MetricValues:
            return read(tallier.under(settings), each, calibrator)

        for each in each_slice(keys, self.rows.models.size, self.config.slices):
            sample = each.sample(keys, tallier.bootstrap)
            for calibrator in [only] if only else self.rows.calibrators_of(each.model):
                again = functools.partial(reread, each, calibrator)
                found = read(tallier, each, calibrator)
                findings.add(each, calibrator, found, sample, again, always_binds=bool(only))

    def numbers(self, key: str, column: str) -> Floats:
        """A column for every row of the source, with NaN for null."""
        kind = require_column(self.source, column, key)
        if not (types.is_number(kind) or kind in (pa.bool_(), pa.null())):
            raise InputError(
                f"{self.source.name}: column {column!r} is {kind}, but {key} needs a number in "
                "each row. Convert it, or name another column."
            )
        return np.asarray(self.source.read([column])[column].cast(pa.float64(), safe=False))

    def ids(self, rows: npt.NDArray[np.int32]) -> npt.NDArray[np.object_]:
        """The data.id of these rows of the source, as text."""
        columns = self.source.read(self.config.data.id or [])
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
