"""The kinds of input. Each is one class, and one entry of this table."""

import dataclasses

from calsweep.core.errors import InputError
from calsweep.core.needs import CONFIDENCE, ORDER, OUTCOME
from calsweep.core.settings import Config, Data
from calsweep.data.kinds import class_columns
from calsweep.data.kinds.confidence import BareAnswers, Confidence, Outcomes, Runs
from calsweep.data.kinds.forecasts import Normal, Quantiles, Samples
from calsweep.data.kinds.kind import InputKind
from calsweep.data.kinds.logits import BinaryLogit, Logits
from calsweep.data.kinds.logprobs import Logprob, Options, TopLogprobs
from calsweep.data.kinds.probabilities import BinaryProbability, Probabilities
from calsweep.data.kinds.reduced import ScoredLogits, Sketches
from calsweep.data.kinds.replies import Answers, Prose, TokenLogprobs
from calsweep.data.kinds.uncertainty import Uncertainty
from calsweep.data.kinds.unrecognised import no_predictions
from calsweep.io.read import types
from calsweep.io.read.source import SKETCH_COLUMN, Source
from calsweep.kernels.interface import SKETCH_WIDTH

__all__ = ["KINDS", "InputKind", "Runs", "choose_columns", "choose_kind"]

KINDS: list[type[InputKind]] = [
    Logits,
    BinaryLogit,
    Probabilities,
    BinaryProbability,
    Confidence,
    Prose,
    Logprob,
    TokenLogprobs,
    Answers,
    Uncertainty,
    Options,
    TopLogprobs,
    Normal,
    Quantiles,
    Samples,
]
_REDUCED = {"sketches": Sketches, "scores": ScoredLogits}


def choose_kind(source: Source, config: Config) -> InputKind:
    """Choose from the settings and the column types, never from the values."""
    data = config.data
    if source.prediction:  # data.classes has named its slices
        data = dataclasses.replace(data, classes=None)
    if (chosen := choose_columns(source, config)) is None:
        if config.needs.takes_bare_answers:
            return BareAnswers(source, [], data)
        is_named = data.correct in source.names or "data.correct" in config.origins.changed
        has_outcome = is_named or data.prediction or OUTCOME in config.needs.offers
        return (Outcomes if has_outcome else Runs)(source, [], data)

    role, columns = chosen
    stored = [source.require(column, f"data.{role}") for column in columns]
    of_role = [k for k in KINDS if k.role == role and (data.classes or not k.needs_classes)]
    if not (fitting := [kind for kind in of_role if kind.takes(stored)]):
        odd = (n for n, kind in zip(columns, stored, strict=True) if not types.is_number(kind))
        demand = of_role[0].demand if len(columns) == 1 else InputKind.demand
        raise source.wrong_type(next(odd, columns[0]), f"data.{role}", demand)
    if source.reduction and columns == [source.reduction.column]:
        fitting = [_REDUCED[source.reduction.form]]
    elif columns == [SKETCH_COLUMN] and types.width(stored[0]) in (None, SKETCH_WIDTH):
        raise _lost_metadata(source)
    kind = fitting[0](source, columns, data)
    _check_settings(kind, data)
    if kind.classes is not None:
        kind.check_classes(kind.classes)
    return kind


def choose_columns(source: Source, config: Config) -> tuple[str, list[str]] | None:
    """Choose the predictions' role and columns; None if there are none, and none are needed."""
    if source.prediction:
        return source.prediction[0], [source.prediction[1]]
    data, named = config.data, {}
    for role in dict.fromkeys(str(kind.role) for kind in KINDS):
        if names := getattr(data, role):
            named[role] = [names] if isinstance(names, str) else names
    columns = {r: class_columns.expand(names, source, f"data.{r}") for r, names in named.items()}
    if source.reduction and "logits" not in source.names and columns.get("logits") == ["logits"]:
        columns["logits"] = [source.reduction.column]
    changed = [role for role in columns if f"data.{role}" in config.origins.changed]
    given = [role for role in columns if f"data.{role}" in config.origins.given]
    present = [role for role in given or columns if columns[role][0] in source.names]
    roles = changed or (given if len(given) == 1 else present)
    if len(roles) == 1:
        return roles[0], columns[roles[0]]
    if roles:
        choices = " or ".join(f"data.{role}={named[role][0]}" for role in roles)
        fault = "there is more than one prediction column"
        raise InputError(f"{source.name}: {fault}. Choose with only one of {choices}.")
    has_classes = data.classes and not data.prediction
    is_implied = data.scale or data.normalize or has_classes or data.confidence_pattern
    if {CONFIDENCE, ORDER}.isdisjoint(config.needs.offers) and not is_implied:
        return None
    if SKETCH_COLUMN in source.names:
        raise _lost_metadata(source)
    raise no_predictions(source)


def _lost_metadata(source: Source) -> InputError:
    return InputError(
        f"{source.name}: column {SKETCH_COLUMN!r} lacks the metadata that sketches need. Use the "
        "file as calsweep.Writer wrote it, or rewrite it with pyarrow, which keeps that. If the "
        "column holds no sketches, rename it."
    )


def _check_settings(kind: InputKind, data: Data) -> None:
    is_set = {
        "normalize": data.normalize,
        "scale": data.scale,
        "prediction": data.prediction,
        "pass_mark": data.pass_mark is not None,
        "success": data.success,
        "fractional": data.fractional,
        "absent": data.absent == "mask",
        "classes": data.classes,
        "confidence_pattern": data.confidence_pattern is not None,
        "sequence": data.sequence != "sum",
        "target": data.target == "positive",
    }
    applies = set(kind.settings)
    if data.prediction and "prediction" in applies:
        applies = applies - {"pass_mark"} | {"classes"}
    if data.classes:
        applies.discard("fractional")
    if strays := [key for key in is_set if is_set[key] and key not in applies]:
        setting = "target=positive" if strays[0] == "target" else strays[0]
        raise InputError(
            f"{kind.source_name}: data.{setting} does not apply to column {kind.columns[0]!r}, "
            f"which is read as {kind.name.replace('_', ' ')}. Leave the setting out."
        )
