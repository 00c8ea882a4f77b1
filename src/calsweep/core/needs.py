"""What metrics, calibrators and studies declare, and what a kind of input may offer them.

The planner matches the two once, so that no later stage has to ask which of them a job has.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NewType

from calsweep.core.calendar import Schedule

# Something that rows can hold, in the words that follow "needs" in a message. A new kind of input
# may bring its own.
Offer = NewType("Offer", str)
OUTCOME = Offer("an outcome")
CONFIDENCE = Offer("a confidence")
ORDER = Offer("a confidence or an uncertainty")  # by which rows can be ranked
EVERY_CLASS = Offer("every class's probability")
STORED_PREDICTIONS = Offer("every class")  # as the model gave them, and not reduced to sketches
MEMBERS = Offer("an ensemble's members")
TRUE_CLASS = Offer("every row's true class")
WHOLE_OUTCOMES = Offer("outcomes of 0 or 1")
ONE_LABEL = Offer("one label a row")
PLAIN_ANSWER = WHOLE_OUTCOMES, ONE_LABEL
# Of forecasts of a number.
FORECAST = Offer("a forecast of a number")
MEDIAN = Offer("a forecast's median")
INTERVALS = Offer("a forecast's central intervals")
DISTRIBUTION = Offer("a normal forecast, or samples")
SIGMA = Offer("a forecast's standard deviation")
QUANTILES = Offer("a forecast's quantiles")
SAMPLES = Offer("a forecast's samples")

# How a column of a text file is read. A name is a number if all are; "other" is only passed on.
# A group is a name that may be NA, and an id one that data.id=auto may take.
# A token keeps its spaces, and "tokens" are lists of them with their logprobs.
Use = Literal[
    "prediction",
    "number",
    "name",
    "group",
    "id",
    "text",
    "token",
    "other",
    "tokens",
    "logprobs",
    "answers",
]


Better = Literal["lower", "higher", "zero"] | None


class Keep(enum.IntEnum):
    """What a job must keep of its rows, from the least to the most."""

    SUMS = 0
    LEVELS = 1  # the distinct confidences with their counts, merged if they do not fit
    ROWS = 2


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a study needs of a job. Those of several studies add up."""

    offers: tuple[Offer, ...] = ()
    keep: Keep = Keep.SUMS
    row_bytes: int = 0  # that it adds to each kept row
    whole_source: bool = False  # whether it must see all keys before any row is summed
    unit: str = ""  # what data.id must name, such as "task"
    fit: bool = False  # rows to fit on, even where no calibrator is fitted
    kept_fit_rows: bool = False
    screens: bool = False  # the models' verdicts do not bind, and only say which of them it may use
    takes_a_sample: bool = False  # whether a random few of the rows will do, as under data.judge
    schedule: Schedule | None = None  # if rows are summed by their period too
    # Columns, by their keys under `data`.
    required: tuple[str, ...] = ()  # every row needs a value in these
    optional: tuple[str, ...] = ()  # the same, if the source has them
    reads: tuple[str, ...] = ()  # these are kept beside each row
    uses: Mapping[str, Use] = field(default_factory=dict)  # how columns are read, by their names

    # What it adds to the settings.
    slices: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    calibrators: tuple[str, ...] = ()
    rules: tuple[Mapping[str, Any], ...] = ()
    # The column whose values are agents that answer the same items. It joins data.by, an agent may
    # skip items, and the agents of one model form a panel.
    agents: str = ""

    # Rows that would otherwise be refused, or read in another way.
    unlabelled: bool = False  # evaluated rows may lack a label, and their predictions are kept
    unlabelled_elsewhere: bool = False  # so may the rows of other splits
    outside: bool = False  # the rows of data.ood are read, and not ignored
    judged: bool = False  # a judge's verdict on every row is corrected by the labelled ones
    propensity_bins: int = 0  # if labelled rows stand for the others: in how many bins
    predictions_only: bool = False  # no row needs an outcome, and none is read
    takes_bare_answers: bool = False  # a model may give no confidence in any row
    all_may_abstain: bool = False
    ids_may_restart: bool = False
    own_abstentions: bool = False  # data.abstained is an ordinary column, which the study reads
    credits_handoffs: bool | None = None  # None if the user has not said

    def __add__(self, other: "Needs") -> "Needs":
        total = {}
        for name, ours in vars(self).items():
            theirs = getattr(other, name)
            total[name] = ours + theirs if isinstance(ours, tuple) else ours or theirs
        total["keep"] = max(self.keep, other.keep)
        if other.credits_handoffs is None:
            total["credits_handoffs"] = self.credits_handoffs
        total["row_bytes"] = self.row_bytes + other.row_bytes
        total["uses"] = {**self.uses, **other.uses}
        return Needs(**total)


class Fate(enum.IntEnum):
    """What became of a row that was due to be scored."""

    SCORED = 0
    ABSTAINED = 1
    UNANSWERED = 2
    UNLABELLED = 3  # as a file of labels, and the studies verification and judges, allow
    INVALID = 4


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What comparisons and the gate must know of a figure, whether of a metric or of a study."""

    better: Better = None  # "zero" is nearer to zero
    is_signed: bool = False  # whether a gate judges its absolute value
    is_gated: bool = True  # whether a rule may name it
    is_compared: bool = False  # whether models and slices are paired on it
    is_joint: bool = False  # whether it belongs to several models together
    is_flag: bool = False  # whether it is the outcome of a test, and so has no interval to widen
    is_mean: bool = False  # over rows, so that the mean of the slices is the whole's value
    is_ece: bool = False  # whether it is a mean absolute gap, for which ε is a bound
    fixes_signs: bool = False  # whether its upper draws do, as ECE's: see `paired_with`
    # Whether it holds confidence against the outcome. Among rows that are picked by their outcome,
    # even a calibrated model then does badly.
    of_calibration: bool = False
    counts: tuple[Fate, ...] = ()  # the rows that it counts beside the scored ones
