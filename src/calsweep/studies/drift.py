"""How the gap between confidence and outcome moves over the turns of conversations."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core.arrays import Codes, Floats, Indices, Mask
from calsweep.core.errors import counted, require
from calsweep.core.lazy import scipy
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, PLAIN_ANSWER, Keep, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.keys import Keys
from calsweep.gate.rules import Rule
from calsweep.io.read import types
from calsweep.io.read.columns import encode
from calsweep.stats.figures import OwnRows
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import Guard
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator
from calsweep.studies.study import Column, Measured, Study, as_numbers, in_order, setting
from calsweep.studies.trend import Trend, Turns

_GAPS = -1, 1
_ROUNDING = 1e-9
_SIGNED = Traits(better="zero", is_signed=True, is_compared=True, of_calibration=True)


class Drift(Study):
    name = "drift"

    @dataclass(frozen=True)
    class Settings:
        turns: int = setting(3, "more rises of the gap in a row than this raise the flag")

    columns: ClassVar = {
        "turn": Column("turn", "a number that orders a conversation's rows", "number")
    }
    metrics: ClassVar = {
        **dict.fromkeys(("turn_gap", "drift_slope", "drift_acceleration", "drift_trend"), _SIGNED),
        **dict.fromkeys(
            ("drift_growing", "drift_streak"), Traits(of_calibration=True, is_flag=True)
        ),
    }
    highlights = "drift_slope", "drift_trend", "drift_growing"
    flag = "drift"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(
            offers=(CONFIDENCE, *PLAIN_ANSWER),
            keep=Keep.ROWS,
            unit="conversation",
            required=("turn",),
            reads=("turn", "id"),
            takes_a_sample=True,
            ids_may_restart=True,  # where conversations are stored turn by turn
        )

    @classmethod
    def check_settings(cls, config: Config) -> None:
        require(cls.settings_in(config).turns >= 0, "drift.turns", "be 0 or more")

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        self._most_rises: int = self.settings.turns
        column = self.plan.columns["turn"][0]
        if not types.is_number(self.source.type_of(column)):
            raise self.source.wrong_type(column, "data.turn", "a number")
        codes, values = encode(summary.rows.column(column))
        places = as_numbers(values)
        self._turns = in_order(self.plan, "turn", places)
        self._codes = self._turns.searchsorted(places).astype(np.int32).take(codes)
        self._rests_on_ends: set[int] = set()  # models
        ruled = [rule.bound for rule in self.plan.gate.rules if rule.metric == "drift_streak"]
        most = min(ruled, default=self._most_rises)
        if len(self._turns) <= most + 1:
            self.monitor.notes.append(
                f"With {counted(len(self._turns), 'turn')}, no streak can be above "
                f"{'' if ruled else 'drift.turns='}{most:g}, so nothing is flagged. A rule on "
                "drift_growing needs only two turns."
            )

    @classmethod
    def alarms(cls, plan: Plan) -> list[Rule]:
        alarm = Rule("drift_streak", "max", plan.studies[cls.name].turns)
        return [alarm] if plan.bootstrap.resamples else []

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        codes, turns = self._codes[part.rows.index], self._turns.tolist()
        scored = part.scored(calibrator)
        cells = CellMeans.of(part.row_sample, codes, len(turns), scored.residual)
        rows = Turns(part.row_sample, self._turns[codes], scored.confidence, scored.outcome)
        trend = Trend(rows)
        values = {
            MetricKey("drift_slope"): by_cell.trend(cells, self._turns, 1),
            MetricKey("drift_acceleration"): by_cell.trend(cells, self._turns, 2),
            MetricKey("drift_streak"): _longest_streak(cells, rows, self._turns, trend.has_error),
            MetricKey("drift_trend"): trend.value(),
            MetricKey("drift_growing"): _growing(trend, part.bootstrap.resamples),
        }
        if part.slice.is_whole and trend.direction and not trend.holds_without_last_turns:
            self._rests_on_ends.add(part.slice.model)
        for code, gap in by_cell.means(cells, _GAPS).items():
            values[MetricKey("turn_gap", param=turns[code])] = gap
        if part.slice.is_whole:
            reach = self._conversations.reach[part.slice.model]
            for code in cells.filled.tolist():
                values[MetricKey("turn_reach", param=turns[code])] = MetricValue(float(reach[code]))
        return values

    @functools.cached_property
    def _conversations(self) -> "_Conversations":
        shape = self.plan.models.size, len(self._turns)
        return _Conversations(self.summary.rows.keys, self._codes, shape)

    def conclude(self) -> Iterator[Measured]:
        """List the streaks of single conversations, under the gate's calibrator or the first."""
        for model in sorted(self._rests_on_ends):
            self.monitor.warn(
                f"The drift_trend{self.plan.models.describe(model)} is not clear without each "
                "conversation's last turn, so drift_growing is 0. Conversations that end on an "
                "error, or on a success, make such a trend with no drift."
            )
        keys, conversations = self.summary.rows.keys, self._conversations
        gated = self.plan.gate.calibrator
        calibrator = min(self.plan.calibrators, key=lambda one: one.name != gated)
        residuals = self.summary.rows.scores[calibrator.scored_as].residual
        gaps = conversations.means(residuals, keys.weight)
        firsts, rises = _streaks(gaps, conversations.goes_on)
        is_long = rises > self._most_rises
        firsts, rises = firsts[is_long], rises[is_long]
        models = keys.model[conversations.row_of(firsts)]
        is_listed = self.summary.fitted[models] | (not calibrator.is_fitted)
        firsts, lasts = firsts[is_listed], (firsts + rises)[is_listed]
        listed = {
            "model": models[is_listed],
            "calibrator": calibrator.name,
            "fixed_t": calibrator.fixed_t,
            "unit": self.ids(self.summary.rows[conversations.row_of(firsts)]),
            "rises": lasts - firsts,
            "first_turn": self._turns[conversations.turns[firsts]],
            "last_turn": self._turns[conversations.turns[lasts]],
            "first_gap": gaps[firsts],
            "last_gap": gaps[lasts],
        }
        yield OwnRows("conversations", listed)


class _Conversations:
    """Each conversation's turns in order, one conversation after another."""

    def __init__(self, keys: Keys, turns: Codes, shape: tuple[int, int]) -> None:
        coded = pa.array(keys.unit).dictionary_encode()
        units = len(coded.dictionary)
        conversations = keys.model.astype(np.int64) * units + coded.indices.to_numpy()
        places, self._order = _sorted(conversations * shape[1] + turns)
        self._starts = np.flatnonzero(np.diff(places, prepend=-1))
        conversations, self.turns = np.divmod(places[self._starts], shape[1])
        # Whether the next turn is of the same conversation.
        self.goes_on = conversations[1:] == conversations[:-1]

        lasts = np.flatnonzero(np.append(~self.goes_on, True))
        ends = conversations[lasts] // units * shape[1] + self.turns[lasts]
        ending = np.bincount(ends, minlength=shape[0] * shape[1]).reshape(shape)
        self.reach = ending[:, ::-1].cumsum(axis=1)[:, ::-1]  # that last to each turn, by model

    def row_of(self, turns: Indices) -> Indices:
        return self._order[self._starts[turns]]

    def means(self, values: Floats, weights: Floats | None) -> Floats:
        if len(self._starts) == len(values):
            return values.take(self._order)
        weights = np.ones(len(values)) if weights is None else weights
        totals = np.add.reduceat((values * weights)[self._order], self._starts)
        return np.asarray(totals / np.add.reduceat(weights[self._order], self._starts))


def _sorted(numbers: npt.NDArray[np.int64]) -> tuple[npt.NDArray[np.int64], Indices]:
    """Sort the numbers, with their argsort. Packing indices into the low bits is 10× as fast."""
    bits = len(numbers).bit_length()
    if int(numbers.max()).bit_length() + bits > 63:
        order = np.argsort(numbers, kind="stable")
        return numbers[order], order
    packed = np.sort(numbers << bits | np.arange(len(numbers)))
    return packed >> bits, packed & ((1 << bits) - 1)


def _streaks(gaps: Floats, goes_on: Mask | bool = True) -> tuple[Indices, Indices]:
    """Find where each run of rises in |gap| begins, and how many it has."""
    rises = (np.diff(np.abs(gaps)) > _ROUNDING) & goes_on
    firsts, lasts = np.flatnonzero(np.diff(rises, prepend=False, append=False)).reshape(-1, 2).T
    return firsts, lasts - firsts


def _growing(trend: Trend, resamples: int) -> MetricValue:
    """Flag a growing gap. The draws do not vary, as it is the outcome of a test at their level."""
    if not trend.has_error:
        return MetricValue(math.nan)
    flag = float(trend.moves_away_from_zero and trend.holds_without_last_turns)
    return MetricValue(flag, Draws(*np.full((3, resamples), flag)) if resamples else None, (0, 1))


def _longest_streak(cells: CellMeans, rows: Turns, turns: Floats, can_fire: bool) -> MetricValue:
    """Find the longest run of rises in |gap|. Its lower end is the longest significant part of one,
    over which the gap moves that way within conversations too, and not only through attrition."""
    firsts, rises = _streaks(cells.mean)
    longest, bootstrap = int(rises.max(initial=0)), cells.sample.bootstrap
    if not bootstrap.resamples:
        return MetricValue(longest)
    is_risen, turns, confirmed = _clear_rises(cells), turns[cells.filled], 0
    for first, last in zip(firsts, firsts + rises, strict=True):
        starts, ends = is_risen[first : last + 1, first : last + 1].nonzero()
        length = int((ends - starts).max(initial=0))
        if length > confirmed:
            during = rows.part((rows.turn >= turns[first]) & (rows.turn <= turns[last]))
            within = Trend(during, among=math.comb(len(turns), 2))
            confirmed = length if within.direction == np.sign(cells.mean[last]) else confirmed
    plain = np.full(bootstrap.resamples, float(longest))
    low = np.full(bootstrap.resamples, float(confirmed))
    return MetricValue(longest, Draws(plain, low, plain), (0, len(turns) - 1 if can_fire else 0))


def _clear_rises(cells: CellMeans) -> Mask:
    """Test whether |gap| is larger at the second turn, [from, to], with Bonferroni's correction."""
    ends = cells.mean - 0.5, cells.mean + 0.5
    _, low, high = by_cell.mean_draws(cells, ends, Guard(cells.unit_weight))
    size, turns = np.where(cells.mean < 0, -high, low), len(cells.mean)
    freedom = np.maximum(cells.weight / cells.unit_weight - 1, 1)
    tail = cells.sample.bootstrap.tail / max(1, math.comb(turns, 2))
    errors = -scipy.special.stdtrit(freedom, tail)
    is_clear = np.ones((turns, turns), np.bool_)
    for before in high, -low:
        shared = (before - before.mean(axis=0)).T @ (size - size.mean(axis=0)) / len(size)
        variance = before.var(axis=0)[:, None] + size.var(axis=0) - 2 * shared
        margin = np.maximum.outer(errors, errors) * np.sqrt(variance.clip(min=0))
        is_clear &= size.mean(axis=0) - before.mean(axis=0)[:, None] > margin
    return is_clear
