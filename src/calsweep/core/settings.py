"""The type of every setting. Defaults and meanings are in conf/config.yaml."""

from dataclasses import dataclass, field
from typing import Any, Literal

_NOT_A_KEY = {"omegaconf_ignore": True}

# One of these names the predictions.
ROLE_NAMES = "logits", "probs", "confidence", "logprob", "top_logprobs"
ROLES = frozenset(f"data.{role}" for role in ROLE_NAMES)

# The columns that data.id=auto may take. Of two that are as good, it takes the earlier.
_UNITS = (
    *("question", "task", "item", "example", "sample", "prompt", "conversation", "session"),
    *("episode", "document", "user", "patient"),
)
USUAL_IDS = *(f"{unit}_id" for unit in (*_UNITS, "sequence")), *_UNITS, "id"
# What rows hold, from the most to the least. A confidence comes with an outcome.
Content = Literal["confidence", "outcome", "nothing"]
# How a column of a text file is read. A name is a number if all are; "other" is only passed on.
# A group is a name that may be NA, and an id one that data.id=auto may take.
# A token keeps its spaces, and "tokens" are lists of them with their logprobs.
Use = Literal["prediction", "number", "name", "group", "id", "text", "token", "tokens", "other"]


@dataclass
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


@dataclass
class Split:
    fit_path: str | None
    column: str | None
    fit: str
    eval: str
    fold_column: str | None
    folds: int
    seed: int


@dataclass
class BinningSettings:
    bins: list[int]
    scheme: list[str]
    closed: str


@dataclass
class BootstrapSettings:
    resamples: int
    level: float
    seed: int
    buckets: int | None
    guard: str = "unit"


@dataclass
class HistogramSettings:
    bins: int
    scheme: str


@dataclass
class Compare:
    baseline: Any  # a value, a list of them, or a path
    reference: dict[str, Any] = field(default_factory=dict)


@dataclass
class GateSettings:
    epsilon: float | None
    rules: list[Any]
    calibrator: str
    min_units: int
    slices: str = "each"


@dataclass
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


@dataclass
class Config:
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
    slice_bins: dict[str, Any] = field(default_factory=dict)

    # A default that cannot apply is left out, but the user's own choice is then an error.
    # The dotted keys that the user set.
    typed: frozenset[str] = field(default=frozenset(), metadata=_NOT_A_KEY)
    # Those with another value than the default.
    changed: frozenset[str] = field(default=frozenset(), metadata=_NOT_A_KEY)
    # Both together, and so also those of a preset.
    given: frozenset[str] = field(default=frozenset(), metadata=_NOT_A_KEY)

    # Whether the role only stands for an argument's name, as in evaluate(logits=...).
    role_is_argument: bool = field(default=False, metadata=_NOT_A_KEY)
    # Whether data.id was auto. It is then null, or the column that was found.
    finds_id: bool = field(default=False, metadata=_NOT_A_KEY)
    # The studies' required columns, by key.
    study_columns: dict[str, str] = field(default_factory=dict, metadata=_NOT_A_KEY)
    # How each column that they may use is read.
    study_uses: dict[str, Use] = field(default_factory=dict, metadata=_NOT_A_KEY)
    # The keys of those that may be absent.
    optional_columns: list[str] = field(default_factory=list, metadata=_NOT_A_KEY)
    # Whether a study needs data.id.
    needs_units: bool = field(default=False, metadata=_NOT_A_KEY)
    # Whether a null label is allowed.
    keeps_unlabelled: bool = field(default=False, metadata=_NOT_A_KEY)
    # Whether a study reads data.abstained in its own way.
    study_reads_abstained: bool = field(default=False, metadata=_NOT_A_KEY)
    # The least that rows hold.
    needs: Content = field(default="confidence", metadata=_NOT_A_KEY)
    # Whether a study needs fit rows.
    study_fits: bool = field(default=False, metadata=_NOT_A_KEY)
    # Whether it needs them kept.
    keeps_fit_rows: bool = field(default=False, metadata=_NOT_A_KEY)

    def of_study(self, name: str) -> Any:
        """A study's settings, which config/keys.py adds to these."""
        return getattr(self, name)

    def has_typed_role(self, role: str | None) -> bool:
        """Whether the user has said in a setting how the predictions are read."""
        return f"data.{role}" in self.typed and not self.role_is_argument

    @property
    def credits_handoffs(self) -> bool:
        return bool(self.of_study("abstention").credit_handoffs)

    def is_gated(self) -> bool:
        return self.gate.epsilon is not None or bool(self.gate.rules)

    def wants_truth(self) -> bool:
        """Whether anything needs the true class, besides a stated confidence."""
        is_compared = self.compare.baseline is not None
        return is_compared or self.is_gated() or "majority_accuracy" in self.metrics

    def fits_any(self) -> bool:
        return self.study_fits or bool(set(self.calibrators) - {"none", "fixed"})
