"""The conditions that rows were run under, and the baseline among them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import limits
from calsweep.core.arrays import Codes, Floats, Mask
from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.needs import Fate, Traits
from calsweep.io.read import types
from calsweep.io.read.columns import encode, text_of, texts
from calsweep.io.read.names import spelling
from calsweep.stats.metrics.estimate import Draws, MetricValue
from calsweep.stats.plan import Plan
from calsweep.studies.study import Column, as_numbers

CONDITION = Column("condition", "what was done to the input, such as a level of noise or a prompt")

ROBUSTNESS = Traits(better="higher", counts=(Fate.UNANSWERED,))
_LEAST_ACCURACY = 1e-12


def indices_in(order: list[object], names: Iterable[str | None]) -> dict[str, int]:
    """Find the index in robustness.order of each of these lower-case names that it lists."""
    present = set(names)
    listed = (spelling(text_of(entry).lower(), present) for entry in order)
    return {name: index for index, name in enumerate(listed) if name is not None}


def severity_levels(values: pa.Array, order: Any) -> Floats | None:
    """Place each condition in their order, with NaN if it has no place. None with no order."""
    if isinstance(order, list):
        names = [(name or "").lower() for name in texts(values).to_pylist()]
        places = indices_in(order, names)
        return np.array([places.get(name, math.nan) for name in names])
    if order != "auto":
        return None
    if types.is_number(values.type):
        return as_numbers(values)
    # A CSV's column is text if a number in it is padded, as 0.50 is.
    words = pl.Series(texts(values))
    numbers = words.cast(pl.Float64, strict=False)
    are_numbers = numbers.is_finite().sum() == words.count() > 0
    return numbers.to_numpy() if are_numbers and words.n_unique() <= limits.LEVELS else None


def find_conditions(
    conditions: pa.Array, is_scored: Mask, plan: Plan, settings: Any
) -> tuple[Codes, int]:
    """Number the conditions of rows or slices, and find the baseline by the settings `robustness`.

    A baseline with none that is scored is refused, and not replaced.
    """
    column = plan.column("condition")
    codes, values = encode(conditions)
    names, present = texts(values).to_pylist(), np.unique(codes[is_scored]).tolist()
    shown, words = [names[code] for code in present], [(name or "").lower() for name in names]

    def refusal(fault: str) -> InputError:
        where = f"{plan.source.name}, column {column!r}"
        return InputError(f"{where}: {fault} Its values are {listing(shown)}.")

    wanted = None if settings.baseline is None else text_of(settings.baseline)
    if (places := severity_levels(values, settings.order)) is not None:
        if unplaced := [names[code] for code in present if np.isnan(places[code])]:
            raise refusal(f"robustness.order lacks {listing(unplaced)}.")
        if isinstance(settings.order, list):
            wanted = wanted or text_of(settings.order[0]).lower()
        else:
            wanted = wanted or names[np.nanargmin(places)]
    if wanted is None and "baseline" not in words:
        raise refusal("set robustness.baseline to the condition to compare with.")
    wanted = wanted or "baseline"
    wanted = spelling(wanted, shown) or wanted
    alike = [code for code in present if words[code] == wanted.lower()]
    if not alike:
        hint = suggestion(wanted, shown) or " Set robustness.baseline."
        raise refusal(f"no evaluated row has the baseline condition, {wanted}.{hint}")
    return codes, max(alike, key=lambda code: names[code] == wanted)


def relative_accuracy(accuracy: MetricValue, baseline: MetricValue) -> MetricValue:
    """Compute min(accuracy / the baseline's, 1). Units that both have are paired by their draws."""
    if not baseline.value > 0:
        return MetricValue(math.nan, rows=accuracy.rows)
    draws = None
    if accuracy.draws is not None and baseline.draws is not None:
        plain, low, high = baseline.draws
        pairs = zip(accuracy.draws, (plain, high, low), strict=True)
        draws = Draws(*(np.minimum(a / b.clip(min=_LEAST_ACCURACY), 1) for a, b in pairs))
    return MetricValue(min(accuracy.value / baseline.value, 1), draws, (0, 1), accuracy.rows)
