"""What a study is given, and the steps in which it may take part."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.calibrate.calibrators import Calibrators
from calsweep.core import limits
from calsweep.core.arrays import Floats, Indices
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Needs, Traits, Use
from calsweep.core.settings import Config, named_by
from calsweep.data.batch import Batch
from calsweep.data.keys.slices import Slice, joined, slices_of
from calsweep.data.passes import Passes
from calsweep.gate.rules import Rule, Ruling
from calsweep.io.read.columns import floats, texts
from calsweep.io.read.types import is_numeric
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import Figures, OwnRows
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator, Rows

Measured = Figures | Ruling | OwnRows


def setting(default: Any, meaning: str, *, distinct: bool = False) -> Any:
    """Declare a key under the study's name. Repeats are dropped from a `distinct` list."""
    metadata = {"meaning": meaning, "distinct": distinct}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


class Column(NamedTuple):
    """A study's key under `data`. `auto` is the column of the key's name, if the source has it."""

    default: str | list[str] | None
    meaning: str
    use: Use = "name"


AGENT = Column("agent", "the judge or the tool that gave each row")


def agent_column(config: Config) -> str:
    return next(iter(named_by(config, "agent")), "")


class Fitting(NamedTuple):
    """A job whose calibrators have been fitted."""

    plan: Plan
    evaluated: Passes
    to_fit: Passes | None
    fits: Calibrators | None
    monitor: Monitor


class Study:
    """A question beyond single metrics. Its members are in the order in which a job uses them.

    The class declares its needs, and takes part in the passes. An instance measures one summary.
    """

    name: ClassVar[str]  # in `studies`, and of its section of the config

    @dataclass(frozen=True)
    class Settings:
        pass

    columns: ClassVar[dict[str, Column]] = {}  # the keys under `data` that it brings
    metrics: ClassVar[dict[str, Traits]] = {}  # those that it gives, but for plain counts
    statistics: ClassVar[tuple[type[Statistic], ...]] = ()  # of its own
    highlights: ClassVar[tuple[str, ...]] = ()  # what the terminal shows for several models
    flag: ClassVar[str | None] = None  # what its alarms are for, if the gate's wording names them
    # For each of `summary.all_rows`: the rows that it stands for, if only some have a label.
    stands_for: Floats | None = None
    # If its slices have other rows than the job's: the view of them, which `compute` is given too.
    view: SummaryView | None = None

    # With the config, before any job.

    @classmethod
    def settings_in(cls, config: Config) -> Any:
        """Pick the settings that the plan keeps for it."""
        return getattr(config, cls.name)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        """Declare what it needs of the input and of the job, under these settings."""
        return Needs()

    @classmethod
    def needs_in_any_job(cls, config: Config) -> Needs:
        """Declare what its settings ask for even where `studies` does not name it."""
        return Needs()

    @classmethod
    def check_settings(cls, config: Config) -> None:
        """Refuse settings that cannot work."""

    # With the plan, on every rank.

    @classmethod
    def check(cls, plan: Plan) -> None:
        """Refuse a source that it cannot take, before any prediction is read."""

    @classmethod
    def judged_by(cls, plan: Plan, rules: list[Rule]) -> list[Rule]:
        """Adapt the gate's rules to this study."""
        return rules

    @classmethod
    def alarms(cls, plan: Plan) -> list[Rule]:
        """Give its own rules, which fail or pass, and are never inconclusive for want of rows."""
        return []

    @classmethod
    def learn(cls, fitting: Fitting) -> Any:
        """Make passes of its own after the fit. What it returns becomes `learned`."""

    @classmethod
    def annotate(cls, plan: Plan, fits: Calibrators | None, batch: Batch) -> dict[str, Any]:
        """Work out columns [n] from the predictions, which kept rows then have in `notes`."""
        return {}

    # With the summary, on the first rank.

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        self.summary, self.plan, self.monitor = summary, summary.plan, monitor
        self.kind, self.source = self.plan.kind, self.plan.source
        self.settings: Any = self.plan.studies[self.name]
        self.learned: Any = summary.learned.get(self.name)

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        """Compute the values of one slice. It may be asked again, under a stricter bootstrap."""
        return {}

    def note(self, part: SliceView, calibrator: Calibrator, values: MetricValues) -> None:
        """See all values of a slice, those of the metrics too. It is called once for each."""

    def stored(self) -> dict[tuple[str, int, int], dict[str, Any]]:
        """Add parameters to the table `calibrators`: by name, model, and 0 or 1 + the fold."""
        return {}

    def conclude(self) -> Iterable[Measured]:
        """Give what follows from all slices, or from rows that were not scored."""
        return []

    def after_screening(self, left_out: set[int]) -> Iterable[Measured]:
        """Give what depends on which models did not pass, if its needs say that it `screens`."""
        return []

    # For the studies' own use.

    def by_slice(
        self,
        rows: Rows,
        compute: Callable[[SliceView, Calibrator], MetricValues],
        only: Calibrator | None = None,
    ) -> Iterator[Figures]:
        """Yield figures for each slice of `rows`, which may include rows that were not scored.

        They are computed under each calibrator, or under `only`. In that case their verdicts are
        binding, whatever gate.calibrator is.
        """

        def again(
            members: Indices, calibrator: Calibrator, where: Slice, _: str, strict: Bootstrap
        ) -> MetricValues:
            return compute(SliceView(self.summary, where, strict, rows[members]), calibrator)

        binds = only is not None
        for where, members in slices_of(rows.keys, self.plan.slicings):
            part = SliceView(self.summary, where, self.plan.bootstrap, rows[members])
            for calibrator in [only] if only else self.summary.calibrators_of(where.model):
                values = compute(part, calibrator)
                remeasure = functools.partial(again, members, calibrator)
                yield Figures(where, calibrator, values, part.sample, remeasure, always_binds=binds)

    def numbers(self, rows: Rows, key: str, column: str) -> Floats:
        """Read a column of numbers, with NaN for null."""
        kind = self.source.type_of(column)
        if not (is_numeric(kind) or kind == pa.null()):
            raise self.source.wrong_type(column, key, "a number")
        return floats(rows.column(column))

    def ids(self, rows: Rows) -> npt.NDArray[np.object_]:
        """Read the rows' data.id, as text."""
        parts = [texts(rows.column(name)).to_pylist() for name in self.plan.ids]
        return np.array([joined(names) for names in zip(*parts, strict=True)], object)


def keyed(values: dict[str, MetricValue], param: float | None = None) -> MetricValues:
    """Turn the metrics' names into keys, all with this `param`."""
    return {MetricKey(name, param=param): value for name, value in values.items()}


def reweighted(rows: Rows, weights: Floats) -> Rows:
    return dataclasses.replace(rows, keys=dataclasses.replace(rows.keys, weight=weights))


def in_order(plan: Plan, key: str, places: Floats) -> Floats:
    """Sort the distinct places that the values of data.<key> have, and refuse too many."""
    levels = np.unique(places)
    where = f"{plan.source.name}, column {plan.column(key)!r}"
    if not np.isfinite(levels).all():
        raise InputError(f"{where}: data.{key} must be finite. Fix its rows.")
    draws = max(plan.bootstrap.resamples, 1 if plan.bootstrap.is_exact else plan.bootstrap.buckets)
    most = min(limits.LEVELS, limits.BIN_REPLICATES // draws)
    limits.enforce(len(levels), most, f"{where}: values", "Group them into fewer.")
    return np.asarray(levels, float)


def as_numbers(values: pa.Array) -> Floats:
    """Read numbers as they are printed, so that float32 0.3 is 0.3."""
    return floats(texts(values))
