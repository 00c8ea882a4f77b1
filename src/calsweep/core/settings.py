"""The type of every setting. Defaults and meanings are in conf/config.yaml."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calsweep.core.needs import Needs

_NOT_A_KEY = {"omegaconf_ignore": True}

# The columns that data.id=auto may take. Of two that are as good, it takes the earlier.
_UNITS = (
    *("question", "task", "item", "example", "sample", "prompt", "conversation", "session"),
    *("episode", "document", "user", "patient"),
)
USUAL_IDS = *(f"{unit}_id" for unit in (*_UNITS, "sequence")), *_UNITS, "id"

# Before data.label, where the predictions' own column has that name too.
OF_LABELS_PATH = "labels_path."
SOURCE_ROW = "source_row"  # the column in which `calsweep audit` numbers the rows that it draws


@dataclass(frozen=True)
class Data:
    path: list[str] | None
    logits: list[str] | None
    probs: list[str] | None
    confidence: str | None
    label: str
    correct: str
    pass_mark: float | None
    prediction: str | None
    classes: list[Any] | None
    scale: list[float] | None
    normalize: bool
    clip: float | None
    target: str
    weight: str | None
    id: list[str] | None
    by: list[str]
    ignore_label: Any
    invalid: str
    logprob: str | None = None
    top_logprobs: str | None = None
    absent: str = "error"
    success: list[Any] | None = None
    fractional: bool = False
    multilabel: bool = False
    abstained: str | None = "auto"
    unanswered: str | None = "auto"
    due: str = "all"
    labels_path: str | None = None
    uncertainty: str | None = None
    confidence_pattern: str | None = None
    answers: str | None = None
    token_logprobs: str | None = None
    sequence: str = "sum"
    judge: str | None = None
    time_zone: str = "UTC"
    day_first: bool | None = None
    mean: list[str] | None = None
    std: str | None = None
    quantiles: list[str] | None = None
    levels: Any = None  # a list, or the name of a column
    samples: list[str] | None = None
    intervals: list[float] | None = None
    ood: str | None = None
    members: Any = False  # true, or the name of a column

    @property
    def has_forecasts(self) -> bool:
        return bool(self.mean or self.quantiles or self.samples)


@dataclass(frozen=True)
class Split:
    fit_path: str | None
    column: str | None
    fit: str
    eval: str
    fold_column: str | None
    folds: int
    seed: int


@dataclass(frozen=True)
class BinningSettings:
    bins: list[int]
    scheme: list[str]
    closed: str
    add_logit: bool | None = None


@dataclass(frozen=True)
class BootstrapSettings:
    resamples: int
    level: float
    seed: int
    buckets: int | None
    guard: str = "unit"


@dataclass(frozen=True)
class HistogramSettings:
    bins: int
    scheme: str


@dataclass(frozen=True)
class Compare:
    baseline: Any  # a value, a list of them, or a path
    reference: dict[str, Any] = field(default_factory=dict)
    calibrator: str = "none"


@dataclass(frozen=True)
class GateSettings:
    epsilon: float | None
    rules: list[Any]
    calibrator: str
    min_units: int
    slices: str = "each"
    looks: str = "auto"


@dataclass(frozen=True)
class Cluster:
    """conf/cluster/ gives values to the keys that each launcher reads."""

    launcher: str
    workers: int | None = None
    ranks: int | None = None
    rank_timeout_s: float = 120
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus_per_node: int | None = None
    gres: str | None = None
    cpus_per_task: int | None = None
    mem_gb: float | None = None
    timeout_min: int = 60
    max_num_timeout: int | None = None
    signal_delay_s: int | None = None
    array_parallelism: int | None = None
    setup: list[str] = field(default_factory=list)
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    tasks: int | None = None
    logs: str | None = None


class Origins(NamedTuple):
    """Where the settings came from, by their dotted keys.

    A default that cannot apply to a source is left out, where the user's own choice is an error.
    """

    typed: frozenset[str] = frozenset()  # written in an override or a file, whatever the value
    changed: frozenset[str] = frozenset()  # with another value than the default, also by a preset
    role_is_argument: bool = False  # data.logits, say, only stands for evaluate(logits=...)
    finds_id: bool = False  # data.id was auto, and is now null or the column that was found
    lacks_units: bool = False  # such a column may name them, but the rows have been summed

    @property
    def given(self) -> frozenset[str]:
        """The keys that are typed or changed."""
        return self.typed | self.changed

    def has_typed_role(self, role: str | None) -> bool:
        """Whether the user has said in a setting how the predictions are read."""
        return f"data.{role}" in self.typed and not self.role_is_argument


@dataclass(frozen=True)
class Config:
    """All settings. config/keys.py adds those that studies and kinds of input declare."""

    data: Data
    split: Split
    calibrators: list[str]
    temperatures: list[float]
    histogram: HistogramSettings
    binning: BinningSettings
    metrics: list[str]
    slices: list[list[str]]
    studies: list[str]
    bootstrap: BootstrapSettings
    compare: Compare
    gate: GateSettings
    device: str
    memory_gb: Any  # a number, or "auto"
    resume: bool
    cluster: Cluster
    rank_by: str = "confidence"
    confident_errors: int = 10
    slice_bins: dict[str, Any] = field(default_factory=dict)
    row_metrics: dict[str, Any] = field(default_factory=dict)
    ways: dict[str, Any] = field(default_factory=dict)
    # The config of the way that this one is compared with, unless it is that one itself.
    baseline_way: Any = field(default=None, metadata=_NOT_A_KEY)
    origins: Origins = field(default=Origins(), metadata=_NOT_A_KEY)
    needs: Needs = field(default_factory=Needs, metadata=_NOT_A_KEY)  # of all its studies

    def paths(self) -> list[str]:
        """List all settings that may be paths of sources."""
        others = self.data.labels_path, self.split.fit_path, self.compare.baseline
        return [*(self.data.path or ()), *(str(path) for path in others if path)]

    def compares_ways(self) -> bool:
        """Whether the baseline is the same source, as one of `ways` reads it."""
        return str(self.compare.baseline) in self.ways

    def is_gated(self) -> bool:
        return self.gate.epsilon is not None or bool(self.gate.rules)

    def looks_often(self) -> bool:
        return looks_often(self.gate, self.studies)

    def holds_to_the_labels(self) -> bool:
        """Whether a gate judges every row of a file of labels, whatever the predictions say."""
        return self.is_gated() and bool(self.data.labels_path) and self.data.due == "all"

    def wants_truth(self) -> bool:
        """Whether anything needs the true class, besides a stated confidence."""
        is_compared = self.compare.baseline is not None
        return is_compared or self.is_gated() or "majority_accuracy" in self.metrics

    def fits_any(self) -> bool:
        return self.needs.fit or bool(set(self.calibrators) - {"none", "fixed"})


def column_of_members(config: Config) -> str | None:
    members = config.data.members
    return members if isinstance(members, str) else None


def looks_often(gate: GateSettings, studies: Collection[str]) -> bool:
    """Whether verdicts must hold however often the gate is run."""
    return gate.looks == "many" or (gate.looks == "auto" and "monitor" in studies)


def named_by(config: Config, key: str) -> list[str]:
    """List the columns that data.<key> names: several, one or none."""
    named = getattr(config.data, key)
    return [named] if isinstance(named, str) else named or []


def sought_by(config: Config, key: str) -> list[str]:
    """List the columns that a key under `data` names. Under `auto`, that is the key's own name."""
    return [key if column == "auto" else column for column in named_by(config, key) if column]


def flag_columns(config: Config) -> list[str]:
    """List the columns that data.abstained and data.unanswered name, or look for."""
    return [*sought_by(config, "abstained"), *sought_by(config, "unanswered")]
