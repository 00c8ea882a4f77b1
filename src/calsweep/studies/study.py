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

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import ScoredBatch
from calsweep.core import limits
from calsweep.core.arrays import Floats, Indices
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config, Content, Use
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.keys.slices import Slice, joined, slices_of
from calsweep.data.passes import Passes
from calsweep.engine.findings import Findings
from calsweep.gate.rules import Rule
from calsweep.io.read.columns import floats, texts
from calsweep.io.read.source import Source
from calsweep.io.read.types import is_numeric
from calsweep.stats.account import Fate
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import Better, MetricValues
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Need
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.stats.summary.sums import Summed
from calsweep.stats.tally.view import SliceView, SummaryView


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


class Fitting(NamedTuple):
    """A job whose calibrators have been fitted."""

    plan: Plan
    evaluated: Passes
    to_fit: Passes | None
    fits: Calibrators | None
    monitor: Monitor


class Study:
    @dataclass
    class Settings:
        pass

    columns: ClassVar[dict[str, Column]] = {}  # the keys under `data` that it brings
    required: ClassVar[tuple[str, ...]] = ()  # the keys in whose columns every row needs a value
    optional: ClassVar[tuple[str, ...]] = ()  # the same, if the source has them
    content: ClassVar[Content] = "confidence"  # the least that rows must hold
    need: ClassVar[Need] = Need.ROWS
    takes_parts: ClassVar[bool] = True  # whether its sums can be made before all slices are known
    takes_fractions: ClassVar[bool] = False  # under data.fractional
    takes_multilabel: ClassVar[bool] = False
    # If it needs rows: the keys whose columns are kept with them, the rows with no outcome whose
    # predictions it uses, and the bytes that it adds for each.
    reads: ClassVar[tuple[str, ...]] = ()
    unlabelled: ClassVar[tuple[Role, ...]] = ()
    row_bytes: ClassVar[int] = 0
    unit: ClassVar[str | None] = None  # what data.id must name, if it is needed
    metrics: ClassVar[tuple[str, ...]] = ()  # those that can be gated
    joint: ClassVar[tuple[str, ...]] = ()  # those of them that belong to no single model
    compared: ClassVar[dict[str, Better]] = {}  # those of `compute` that models are paired on
    higher_is_better: ClassVar[tuple[str, ...]] = ()  # of the metrics that are not in `compared`
    of_calibration: ClassVar[tuple[str, ...]] = ()  # see metrics.OF_CALIBRATION
    # The metrics that count rows with such a fate, beside the scored ones.
    counts: ClassVar[dict[Fate, tuple[str, ...]]] = {}
    highlights: ClassVar[tuple[str, ...]] = ()  # what the terminal shows for several models

    # For each of `summary.all_rows`: the rows that it stands for, if only some have a label.
    stands_for: Floats | None = None

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        self.summary, self.plan, self.monitor = summary, summary.plan, monitor
        self.config, self.kind, self.source = self.plan.config, self.plan.kind, self.plan.source
        self.learned: Any = summary.learned.get(type(self))

    @classmethod
    def prepare(cls, config: Config) -> None:
        """Before any job: refuse settings that cannot work, and add what it needs of the sweep."""

    @classmethod
    def check(cls, plan: Plan) -> None:
        """Before any prediction is read: refuse a source that it cannot take."""

    @classmethod
    def learn(cls, fitting: Fitting) -> Any:
        """Passes of its own, on every rank. What it gives becomes `learned`."""

    @classmethod
    def per_row(
        cls, plan: Plan, learned: Any, batch: Batch, scored: ScoredBatch, calibrator: Calibrator
    ) -> dict[str, Any]:
        """Columns for its `sums`, beside the rows' scores."""
        return {}

    @classmethod
    def columns_read(cls, source: Source, config: Config) -> list[str]:
        """The source's columns for the keys in `reads`."""
        names = []
        for key in cls.reads:
            named = getattr(config.data, key)
            if named == "auto" or key in cls.optional:
                named = source.optional(config, key)
            for name in filter(None, named if isinstance(named, list) else [named]):
                source.require(name, f"data.{key}")
                names.append(name)
        return names

    @classmethod
    def sums(cls, plan: Plan) -> dict[str, Summed]:
        """Sums that it needs of each slice under each calibrator, by name."""
        return {}

    @classmethod
    def annotate(cls, plan: Plan, fits: Calibrators | None, batch: Batch) -> dict[str, Any]:
        """What it needs of each prediction besides its scores. The rows keep it in `notes`."""
        return {}

    def judged_by(self, rules: list[Rule]) -> list[Rule]:
        """The gate's rules, as they apply under this study."""
        return rules

    def alarms(self) -> list[Rule]:
        return []

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        """The figures of one slice. The gate may ask again, under a stricter bootstrap."""
        return {}

    def note(self, part: SliceView, calibrator: Calibrator, values: MetricValues) -> None:
        """Sees every figure of each slice, once."""

    def conclude(self, findings: Findings) -> None:
        """After the last slice."""

    def stored(self) -> dict[tuple[str, int, int], dict[str, Any]]:
        """More parameters for the table `calibrators`: by name, model, and 0 or 1 + the fold."""
        return {}

    def report(
        self,
        findings: Findings,
        rows: Rows,
        compute: Callable[[SliceView, Calibrator], MetricValues],
        only: Calibrator | None = None,
    ) -> None:
        """Add metrics for each slice of `rows`, which may include rows that were not scored.

        They are computed under each calibrator, or under `only`. In that case their verdicts are
        binding, whatever gate.calibrator is.
        """

        def again(
            members: Indices, calibrator: Calibrator, where: Slice, _: str, strict: Bootstrap
        ) -> MetricValues:
            return compute(SliceView(self.summary, where, strict, rows[members]), calibrator)

        for where, members in slices_of(rows.keys, self.plan.slicings):
            part = SliceView(self.summary, where, self.plan.bootstrap, rows[members])
            for calibrator in [only] if only else self.summary.calibrators_of(where.model):
                values = compute(part, calibrator)
                recompute = functools.partial(again, members, calibrator)
                findings.add(
                    where, calibrator, values, part.sample, recompute, always_binds=bool(only)
                )

    def numbers(self, rows: Rows, key: str, column: str) -> Floats:
        """With NaN for null."""
        if not (is_numeric(kind := self.source.type_of(column)) or kind == pa.null()):
            raise self.source.wrong_type(column, key, "a number")
        return floats(rows.column(column))

    def ids(self, rows: Rows) -> npt.NDArray[np.object_]:
        """Their data.id, as text."""
        parts = [texts(rows.column(name)).to_pylist() for name in self.config.data.id or []]
        return np.array([joined(names) for names in zip(*parts, strict=True)], object)


def in_order(plan: Plan, key: str, places: Sequence[float] | Floats) -> Floats:
    """The distinct places that the values of data.<key> have, ascending."""
    levels = np.unique(places)
    where = f"{plan.source.name}, column {getattr(plan.config.data, key)!r}"
    if not np.isfinite(levels).all():
        raise InputError(f"{where}: data.{key} must be finite. Fix its rows.")
    draws = max(plan.bootstrap.resamples, plan.config.bootstrap.buckets or 0, 1)
    most = min(limits.LEVELS, limits.BIN_REPLICATES // draws)
    limits.enforce(len(levels), most, f"{where}: values", "Group them into fewer.")
    return np.asarray(levels, float)


def as_numbers(values: pa.Array) -> Floats:
    """As they are printed, so that float32 0.3 is 0.3."""
    return floats(texts(values))
