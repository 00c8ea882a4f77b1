"""Advice for a source in which no column has a default name for predictions."""

import collections
import re

import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io.read.source import Source

# The words in a column's name that suggest a role. The first role that fits is taken.
_WORDS = {
    "top_logprobs": r"top_?log_?probs?",
    "token_logprobs": r"tokens?_?log_?probs?",
    "logprob": r"log_?prob",
    "logits": r"logits?|log_?probs",
    "probs": r"probs?|probas?|probabilit(y|ies)|softmax",
    "confidence": r"conf|confidences?|certainty|reply|response|completion",
    "uncertainty": r"uncertainty|entropy",
    "answers": r"answers",
    "mean": r"mu|mean|loc|yhat",
    "std": r"sigma|std|sd|stddev|stdev",
    "levels": r"quantile|quantile_level|tau",
    "draws": r"draw|sample_id",
    "samples": r"samples|draws",
    "values": r"^(value|predicted|prediction|forecast)$",
}
_OF_ONE_COLUMN = (
    *("top_logprobs", "token_logprobs", "logprob", "logits", "probs", "confidence"),
    *("uncertainty", "answers", "samples"),
)
_MOST_GUESSES = 3
_ALL_KEYS = "`calsweep run PATH --defaults` lists the keys for every kind of prediction."


def no_predictions(source: Source) -> InputError:
    """Make the error, with the settings that the columns' names suggest."""
    guesses = _guesses(source)[:_MOST_GUESSES]
    if guesses:
        way_out = f"Name the predictions, perhaps with {', or with '.join(guesses)}."
    else:
        way_out = "Name the predictions with data.logits, data.probs or data.confidence."
    return InputError(
        f"{source.name}: there is no column 'logits', 'probs' or 'confidence'. The columns are "
        f"{listing(source.names)}. {way_out} {_ALL_KEYS}"
    )


def _guesses(source: Source) -> list[str]:
    names = source.names
    numbered: dict[str, list[str]] = collections.defaultdict(list)
    for name in names:
        match = re.fullmatch(r"(.*?\D)(\d+(?:\.\d+)?)", name)
        if match and source.type_if_any(name) != pa.string():
            numbered[match[1]].append(match[2])
    series = {prefix: numbers for prefix, numbers in numbered.items() if len(numbers) > 1}
    in_series = {prefix + number for prefix in series for number in series[prefix]}
    found: dict[str | None, str] = {}
    for name in names:
        if name not in in_series:
            found.setdefault(_role_of(name), name)

    guesses = [_of_a_series(prefix, numbers) for prefix, numbers in series.items()]
    if "mean" in found and "std" in found:
        guesses.append(f"data.mean={found['mean']} data.std={found['std']}")
    by_id = "and in data.id the columns that name a forecast"
    if "values" in found and "levels" in found:
        guesses.append(f"data.quantiles={found['values']} data.levels={found['levels']} {by_id}")
    elif "values" in found and "draws" in found and "correct" not in names:
        guesses.append(f"data.samples={found['values']} {by_id}")
    return guesses + [f"data.{role}={found[role]}" for role in _OF_ONE_COLUMN if role in found]


def _role_of(name: str) -> str | None:
    for role, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()):
            return role
    return None


def _of_a_series(prefix: str, numbers: list[str]) -> str:
    """Advise on columns such as logit_0, logit_1, or p10, p50, p90."""
    role, pattern = _role_of(prefix), f"{prefix}*"
    if role in ("logits", "probs", "samples"):
        return f"'data.{role}={pattern}'"
    values = sorted(map(float, numbers))
    counts_up = values == [values[0] + step for step in range(len(values))]
    if re.fullmatch(r"(?i)(p|q|quantile|percentile)[\W_]?", prefix) and not counts_up:
        return f"'data.quantiles={pattern}' and their levels in data.levels"
    return f"'data.logits={pattern}' for logits or 'data.probs={pattern}' for probabilities"
