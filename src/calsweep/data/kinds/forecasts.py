"""Forecasts of a number: a normal distribution, quantiles, or samples. The label is what happened.

Each offers the columns that stats/metrics/forecast.py sums. The classifiers' scores are constant,
and never reported.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import ClassVar, NoReturn

import numpy as np
import pyarrow as pa

from calsweep.core import needs
from calsweep.core.arrays import Codes, Floats, send
from calsweep.core.errors import FIX_OR_DROP, InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import Offer
from calsweep.core.settings import Data
from calsweep.data.kinds.kind import InputKind
from calsweep.data.kinds.labels import Columns, RowFilter
from calsweep.io.read import types
from calsweep.io.read.columns import floats
from calsweep.io.read.source import Source
from calsweep.kernels.rows import Predictions, RowKeys, Scores

_LEVELS = tuple(step / 20 for step in range(1, 20))
_INTERVALS = 0.5, 0.8, 0.9, 0.95
_MAIN_INTERVAL = 0.9
LEAST_LEVEL = "least level"  # a column: 1/(M + 1), the level of the lowest of M samples
DECIMALS = 6  # of a level, so that 1 − 0.95 is 0.05, in float32 too


class Forecast(InputKind):
    settings = ()
    is_vector, hashes_folds = True, False
    has_classes = has_confidence = has_outcome = False
    # Whether a row's PIT is one number, the column "pit". Else it has "below τ" for each level.
    has_one_pit: ClassVar[bool] = False

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        self.class_names = None
        self.levels = _LEVELS
        self.intervals: Sequence[float] = data.intervals or _INTERVALS  # the central ones' levels

    @property
    def main_interval(self) -> float:
        return main_interval(self.intervals)

    @property
    @abstractmethod
    def scores(self) -> list[str]:
        """The columns of `row_columns` whose means metrics take, but for those of intervals."""

    def why_not(self, offer: Offer) -> str:
        return f"column {self.columns[0]!r} is read as {self.name.replace('_', ' ')}."

    def check_classes(self, classes: int) -> None:
        """Check nothing: a row of another length is invalid, if any is."""

    @property
    def truth_columns(self) -> set[str]:
        return {self.data.label}

    def are_class_numbers(self, bounds: pa.Array) -> bool:
        return False

    def read_outcomes(self, columns: Columns, rows: RowFilter) -> tuple[Codes, Floats]:
        name = self.data.label
        if not (types.is_number(columns[name].type) or columns[name].type == pa.null()):
            raise rows.source.wrong_type(name, "data.label", "the observed number")
        self._filter_labels(columns[name], name, rows)
        observed = floats(columns[name])
        rows.reject(~np.isfinite(observed), name, "the observed value is not finite.")
        return np.zeros(len(observed), np.int32), observed

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        return Predictions(self.prepare(values, lengths))

    @property
    def is_fused(self) -> bool:
        return False

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        invalid = predictions.values[:, 0].isnan()
        half = predictions.values.new_full((1, 1), 0.5).expand(betas.shape[1], len(invalid))
        return Scores(half, invalid, invalid, half, half, invalid)

    def logits(self, prepared: Tensor) -> NoReturn:
        raise TypeError("a forecast has no classes")

    probabilities = logits

    def explain(self, row: Tensor) -> str:
        return self._complaint(row)


class Normal(Forecast):
    """A mean and a standard deviation. The calibrator sigma divides that by a temperature's β."""

    name, role = "mean_and_std", "mean"
    has_one_pit = True

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        if not types.is_number(source.require(str(data.std), "data.std")):
            raise source.wrong_type(str(data.std), "data.std", "a number")
        super().__init__(source, [columns[0], str(data.std)], data)

    @classmethod
    def takes(cls, kinds: Sequence[pa.DataType]) -> bool:
        return len(kinds) == 1 and types.is_number(kinds[0])

    @property
    def offers(self) -> set[Offer]:
        return {needs.FORECAST, needs.MEDIAN, needs.INTERVALS, needs.DISTRIBUTION, needs.SIGMA}

    @property
    def scores(self) -> list[str]:
        return ["absolute error", "squared error", "crps", "log score", "squared z"]

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        by_column = values.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        mean, std = by_column
        mean.masked_fill_(~((mean.abs() < math.inf) & (std > 0) & (std < math.inf)), math.nan)
        return by_column.T

    def row_columns(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor
    ) -> dict[str, Tensor]:
        assert keys.observed is not None
        mean, std = predictions.values.T
        std, error = std / _of_rows(betas, keys), keys.observed - mean
        z = error / std
        size, squared, pit = z.abs(), z * z, torch.special.ndtr(z)
        density = (squared * -0.5).exp_() * math.sqrt(2 / math.pi)
        columns = {
            "pit": pit,
            "absolute error": error.abs(),
            "squared error": error * error,
            "crps": (pit * 2 - 1).mul_(z).add_(density).sub_(math.pi**-0.5).mul_(std),
            "log score": std.log().add_(squared, alpha=0.5).add_(math.log(2 * math.pi) / 2),
            "squared z": squared,
        }
        for level in self.intervals:
            reach = NormalDist().inv_cdf((1 + level) / 2)
            columns |= {within(level): size <= reach, width(level): std * (2 * reach)}
        return columns

    def _complaint(self, row: Tensor) -> str:
        mean, std = row.tolist()
        if math.isfinite(mean):
            fault = f"the standard deviation in {self.columns[1]!r} is {std:g}"
            return f"{fault}, and must be finite and above 0. {FIX_OR_DROP}"
        return f"the mean is null or not finite. {FIX_OR_DROP}"


class Quantiles(Forecast):
    name = role = "quantiles"
    demand = "a list of numbers, or a row for each level and data.levels set to their column,"

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        stated = np.round(source.levels or data.levels, DECIMALS)
        self._has_a_row_each = bool(source.levels)
        if self.classes not in (None, len(stated)):
            raise InputError(
                f"{source.name}: data.quantiles has {self.classes:,} quantiles, and data.levels "
                f"{len(stated):,} levels. List one for each, in their order."
            )
        self._order, self.levels = np.argsort(stated), tuple(sorted(stated.tolist()))
        central = [round(1 - 2 * low, DECIMALS) for low in pairs_in(self.levels)]
        if lacking := set(data.intervals or ()) - set(central):
            raise InputError(
                f"{source.name}: data.intervals has {min(lacking):g}, and the quantiles have no "
                "levels at both of its ends. Leave it out."
            )
        self.intervals = data.intervals or sorted(central)

    @property
    def offers(self) -> set[Offer]:
        holds = {needs.MEDIAN: 0.5 in self.levels, needs.INTERVALS: bool(self.intervals)}
        return {needs.FORECAST, needs.QUANTILES, *(offer for offer in holds if holds[offer])}

    def why_not(self, offer: Offer) -> str:
        if offer in (needs.MEDIAN, needs.INTERVALS):
            return f"the quantiles' levels are {list(self.levels)}."
        return super().why_not(offer)

    @property
    def scores(self) -> list[str]:
        holds = {"absolute error": 0.5 in self.levels, "wis": self.intervals, "crossed": True}
        return [name for name in holds if holds[name]]

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        count = len(self.levels)
        own = torch.nn.functional.pad(
            values.double(), (0, max(0, count - values.shape[1])), value=math.nan
        )
        is_valid = own[:, :count].isfinite().all(1)
        is_valid &= values.shape[1] == count if lengths is None else lengths == count
        return own[:, send(self._order, own.device)].masked_fill_(~is_valid[:, None], math.nan)

    def row_columns(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor
    ) -> dict[str, Tensor]:
        assert keys.observed is not None
        stated, observed = predictions.values, keys.observed
        quantiles = stated.sort(1).values
        at = dict(zip(self.levels, quantiles.T, strict=True))
        columns = {below(level): observed <= at[level] for level in at}
        columns |= {tied(level): observed == at[level] for level in at}
        crossed = (stated != quantiles).any(1).double()
        columns["crossed"] = crossed if keys.weights is None else crossed / keys.weights  # a count
        pairs = pairs_in(self.levels)
        for low, high in pairs.items():
            level = round(high - low, DECIMALS)
            columns[within(level)] = (at[low] <= observed) & (observed <= at[high])
            columns[width(level)] = at[high] - at[low]
            columns[tied(low, high)] = columns[tied(low)] & columns[tied(high)]
        if 0.5 in at:
            columns["absolute error"] = (observed - at[0.5]).abs()
        if symmetric := [one for one in self.levels if one in (0.5, *pairs, *pairs.values())]:
            losses = [
                ((observed < at[one]).double() - one) * (at[one] - observed) for one in symmetric
            ]
            columns["wis"] = 2 * torch.stack(losses).mean(0)
        return columns

    def _complaint(self, row: Tensor) -> str:
        if len(row) != len(self.levels):
            fault = f"it has {len(row):,} quantiles, and there are {len(self.levels):,} levels"
            return f"{fault}. {FIX_OR_DROP}"
        level = self.levels[int((~row[self._order].isfinite()).int().argmax())]
        fault = f"the forecast has no finite quantile at the level {level:g}."
        if self._has_a_row_each:
            fault += " All models of a source owe all its levels: give others a source each."
        return f"{fault} {FIX_OR_DROP}"


class Samples(Forecast):
    """Draws from the forecast. Rows may have different numbers of them."""

    name = role = "samples"
    demand = "a list of numbers"

    @property
    def offers(self) -> set[Offer]:
        return {needs.FORECAST, needs.MEDIAN, needs.INTERVALS, needs.DISTRIBUTION, needs.SAMPLES}

    @property
    def scores(self) -> list[str]:
        return ["absolute error", "squared error", "crps", "fair crps", LEAST_LEVEL]

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Pad with +inf, which sorts last."""
        values, places = values.double(), torch.arange(values.shape[1], device=values.device)
        is_there = places < (values.shape[1] if lengths is None else lengths[:, None])
        is_valid = (values.isfinite() | ~is_there).all(1) & (is_there.sum(-1) > 1)
        return values.masked_fill(~is_there, math.inf).masked_fill_(~is_valid[:, None], math.nan)

    def row_columns(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor
    ) -> dict[str, Tensor]:
        assert keys.observed is not None
        errors = predictions.values.sort(1).values - keys.observed[:, None]
        is_there = errors.isfinite()
        count, filled = is_there.sum(1, dtype=torch.float64), errors.masked_fill(~is_there, 0)
        low, high = (errors < 0).sum(1) / (count + 1), ((errors <= 0).sum(1) + 1) / (count + 1)

        def quantile(level: float) -> Tensor:
            """Take the k-th smallest as the quantile at k/(M + 1), as the PIT does."""
            last = (count - 1).clamp(min=0)
            place = (level * (count + 1) - 1).clamp(min=0).minimum(last)
            ends = filled.gather(1, torch.stack([place, place.ceil()], 1).long())
            return torch.lerp(ends[:, 0], ends[:, 1], place.frac())

        ranks = torch.arange(1, errors.shape[1] + 1, device=errors.device)
        spread = ((2 * ranks - count[:, None] - 1) * filled).sum(1) / count
        distance = filled.abs().sum(1) / count
        columns = _shares_below(low, high, self.levels) | {
            "absolute error": quantile(0.5).abs(),
            "squared error": (filled.sum(1) / count).square(),
            "crps": distance - spread / count,
            "fair crps": distance - spread / (count - 1),
            LEAST_LEVEL: 1 / (count + 1),
        }
        for level in self.intervals:
            ends = (1 - level) / 2, (1 + level) / 2
            under, up_to = _shares_below(low, high, ends).values()
            columns[within(level)] = up_to - under
            columns[width(level)] = quantile(ends[1]) - quantile(ends[0])
        return columns

    def _complaint(self, row: Tensor) -> str:
        fault = "a sample is null or not finite" if len(row) > 1 else "it has only one sample"
        return f"{fault}. {FIX_OR_DROP}"


def main_interval(levels: Iterable[float]) -> float:
    """Choose the central interval that stands for all: the nearest to 90%."""
    return min(levels, key=lambda level: abs(level - _MAIN_INTERVAL), default=_MAIN_INTERVAL)


def within(level: float) -> str:
    return f"within {level!r}"


def width(level: float) -> str:
    return f"width {level!r}"


def below(level: float) -> str:
    return f"below {level!r}"


def tied(*levels: float) -> str:
    """Name the column that marks the outcomes which equal the quantiles at all these levels."""
    return f"tied {levels!r}"


def pairs_in(levels: Sequence[float]) -> dict[float, float]:
    """Map the lower level of each central interval to its upper one."""
    mirrored = {low: round(1 - low, DECIMALS) for low in levels if low < 0.5}
    return {low: high for low, high in mirrored.items() if high in levels}


def _of_rows(by_group: Tensor, keys: RowKeys) -> Tensor:
    """Give each row its group's entry, or just the one of the only group."""
    groups = keys.folds if keys.models is None else keys.models * keys.fold_count
    if keys.models is not None and keys.folds is not None:
        groups = groups + keys.folds  # type: ignore[operator]
    return by_group[:1] if groups is None else by_group.index_select(0, groups.int())


def _shares_below(low: Tensor, high: Tensor, levels: Sequence[float]) -> dict[str, Tensor]:
    """Spread each row's PIT evenly from `low` to `high`, and give its share up to each level."""
    span = high - low
    return {below(level): ((level - low) / span).clamp_(0, 1) for level in levels}
