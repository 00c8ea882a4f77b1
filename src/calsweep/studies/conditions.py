"""The conditions that rows were run under, and the baseline among them."""

import math
from typing import NamedTuple

import numpy as np

from calsweep.config.schema import Config
from calsweep.errors import InputError, listing, suggestion
from calsweep.metrics.estimate import Draws, MetricValue
from calsweep.read import types
from calsweep.read.coded import Codes, text_of, texts
from calsweep.score import Rows
from calsweep.studies.study import Column, as_numbers

CONDITION = Column("condition", "what was done to the input, such as a level of noise or a prompt")

_LEAST_ACCURACY = 1e-12


class Conditions(NamedTuple):
    codes: Codes
    baseline: int
    places: list[float] | None  # of each code, if they have an order


def find_conditions(rows: Rows, config: Config) -> Conditions:
    """By the settings under `robustness`."""
    settings, column = config.of_study("robustness"), config.study_columns["data.condition"]
    codes, values = rows.keys.slices[column]
    names, present = texts(values).to_pylist(), np.unique(codes).tolist()
    shown, words = [names[code] for code in present], [(name or "").lower() for name in names]

    def refusal(fault: str) -> InputError:
        where = f"{rows.source}, column {column!r}"
        return InputError(f"{where}: {fault} Its values are {listing(shown)}.")

    wanted, places = None if settings.baseline is None else text_of(settings.baseline), None
    if isinstance(settings.order, list):
        order = [text_of(each).lower() for each in settings.order]
        if unplaced := [names[code] for code in present if words[code] not in order]:
            raise refusal(f"robustness.order lacks {listing(unplaced)}.")
        places = [float(order.index(word) if word in order else -1) for word in words]
        wanted = wanted or order[0]
    elif settings.order == "auto" and types.is_number(values.type):
        places = as_numbers(values)
        wanted = wanted or names[int(np.nanargmin(places))]
    if wanted is None and "baseline" not in words:
        raise refusal("set robustness.baseline to the condition to compare with.")
    wanted = wanted or "baseline"
    if not (alike := [code for code in present if words[code] == wanted.lower()]):
        hint = suggestion(wanted, shown) or " Set robustness.baseline."
        raise refusal(f"no evaluated row has the baseline condition, {wanted}.{hint}")
    return Conditions(codes, max(alike, key=lambda code: names[code] == wanted), places)


def kept_share(accuracy: MetricValue, baseline: MetricValue) -> MetricValue:
    """min(accuracy / the baseline's, 1). Units that both have are paired by their draws."""
    if not baseline.value > 0:
        return MetricValue(math.nan, rows=accuracy.rows)
    draws = None
    if accuracy.draws is not None and baseline.draws is not None:
        plain, low, high = baseline.draws
        pairs = zip(accuracy.draws, (plain, high, low), strict=True)
        draws = Draws(*(np.minimum(a / b.clip(min=_LEAST_ACCURACY), 1) for a, b in pairs))
    return MetricValue(min(accuracy.value / baseline.value, 1), draws, (0, 1), accuracy.rows)
