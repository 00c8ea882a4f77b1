"""A fitted calibrator on new predictions: for `calsweep apply`, and as a torch module."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from calsweep.calibrate.curves import Parameters
from calsweep.calibrate.maps import Uncalibrated, calibrate, on_device, picked
from calsweep.core.arrays import Codes, map_arrays, send
from calsweep.core.errors import InputError
from calsweep.data.kinds import InputKind
from calsweep.data.members.mean import mean_of
from calsweep.engine.serving.stored_fit import StoredFit
from calsweep.io.read.arguments import members_last
from calsweep.kernels.rows import working_dtype

# The score kernel's confidence, on which bins were fitted, is this near torch's in log-odds.
_EDGE_SLACK = 1e-5


class Served(NamedTuple):
    """Calibrated predictions. Nothing is defined for an invalid row."""

    probabilities: Tensor  # [n, K] in the working precision, or P(class 1) [n] in float64
    top_class: Tensor
    top_confidence: Tensor
    invalid: Tensor


def as_tensors(parameters: Parameters, kind: InputKind, device: torch.device) -> Parameters:
    """Convert a stored fit's parameters to what `serve` takes."""
    tensors = on_device(parameters, device)
    if kind.stores_logits and "edges" in tensors:
        edges = tensors["edges"]
        tensors["edges"] = edges + _EDGE_SLACK * edges * (1 - edges)  # rows on one stay below it
    return tensors


def serve(
    name: str,
    fits: Sequence[Parameters | None],
    groups: Codes | None,
    kind: InputKind,
    prepared: Tensor,
    lengths: Tensor | None = None,
) -> Served:
    """Calibrate what `kind.prepare` gives, by `maps.calibrate` and with no kernel of ours."""
    largest = prepared.amax(1) if prepared.ndim == 2 else prepared
    invalid = ~largest.isfinite() if kind.stores_logits else largest.isnan()
    if name == "none":
        every = kind.probabilities(prepared)
        largest, top = every.double().max(1)
        return Served(every if kind.is_vector else every[:, 1].double(), top, largest, invalid)
    seen = Uncalibrated(kind, prepared, lengths, kind.stated_confidence(prepared))
    logits, chosen, confidence, _ = calibrate(name, fits, groups, seen)
    exact = logits.double().softmax(1)
    if kind.is_vector:
        probabilities = exact.to(logits.dtype)
    else:
        probabilities = confidence if confidence is not None and kind.positive else exact[:, 1]
    if chosen is None or confidence is None or kind.positive:
        confidence, chosen = exact.max(1)
    return Served(probabilities, chosen, confidence, invalid)


def serve_each(
    names: Sequence[str], fits: Sequence[Parameters], models: Codes, kind: InputKind, *rows: Any
) -> Served:
    """Serve each model's rows with the calibrator that it has the name and the fit of."""
    distinct, places = np.unique(names, return_inverse=True)
    served = []
    for place, name in enumerate(distinct.tolist()):
        own = [fit if at == place else None for at, fit in zip(places, fits, strict=True)]
        served.append(serve(name, own, models, kind, *rows))
    which = send(places[models], served[0].invalid.device)
    return map_arrays(functools.partial(picked, which), *served)  # type: ignore[no-any-return]


class FittedModule(torch.nn.Module):
    """A module whose parameters are buffers, and stay in float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the buffers but keep their types, as a model's `half()` must not round the fit."""

        def moved(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(moved, recurse)  # type: ignore[no-any-return,no-untyped-call]


class CalibratorModule(FittedModule):
    """Predictions in, probabilities out."""

    settings: Tensor  # JSON, of all that the fit does not hold and its output depends on

    def __init__(self, fit: StoredFit) -> None:
        super().__init__()
        (parameters,) = fit.models.values()
        (self._name,), self._kind = fit.applied, fit.input_kind()
        tensors = as_tensors(parameters, self._kind, torch.device("cpu"))
        self._fitted = list(tensors)
        # Some, such as `to`, are also the names of a module's methods.
        for name, value in tensors.items():
            buffer = torch.as_tensor(value, dtype=torch.float64, device="cpu")
            self.register_buffer(f"fitted_{name}", buffer)
        data = self._kind.data
        of_fit = [self._name, fit.kind, fit.target, fit.classes]
        text = json.dumps([*of_fit, data.scale, data.normalize, data.clip]).encode()
        self.register_buffer("settings", torch.tensor(list(text), dtype=torch.uint8, device="cpu"))

    def forward(self, predictions: Tensor, class_dim: int = -1) -> Tensor:
        """Return probabilities in the shape of `predictions`, in float32 unless those are float64.

        Binary scores and confidences have no dimension of classes. An invalid prediction gives NaN.
        An ensemble's fit takes [rows, ..., members, classes], and gives its mean's probabilities.
        """
        kind, shape = self._kind, predictions.shape
        values = predictions if predictions.is_floating_point() else predictions.double()
        if kind.data.members:
            values = self._mean_of(values, class_dim)
            # The classes take the members' place.
            class_dim = class_dim % len(shape) - 1 if kind.is_vector and len(shape) > 3 else -1
            values = values.movedim(-1, class_dim)
            shape = values.shape
        if kind.is_vector:
            if shape[class_dim] != kind.classes:
                raise InputError(
                    f"Dimension {class_dim} of the shape {list(shape)} has {shape[class_dim]:,} "
                    f"classes, but the calibrator was fitted on {kind.classes:,}. Check class_dim."
                )
            values = values.movedim(class_dim, -1)
        rows = values.reshape(-1, values.shape[-1]) if kind.is_vector else values.reshape(-1)
        fit = {name: getattr(self, f"fitted_{name}").to(rows.device) for name in self._fitted}
        probabilities, _, _, invalid = serve(self._name, [fit], None, kind, kind.prepare(rows))
        invalid = invalid[:, None] if kind.is_vector else invalid
        probabilities = probabilities.masked_fill(invalid, math.nan)
        probabilities = probabilities.to(working_dtype(values.dtype)).reshape(values.shape)
        return probabilities.movedim(-1, class_dim) if kind.is_vector else probabilities

    def _mean_of(self, members: Tensor, class_dim: int) -> Tensor:
        axes = 2 if self._kind.is_vector else 1
        if members.ndim <= axes:
            due = "[rows, members, classes]" if axes == 2 else "[rows, members]"
            raise InputError(
                f"It was fitted on an ensemble, and takes {due}, not {list(members.shape)}."
            )
        members = members_last(members, class_dim) if axes == 2 else members
        mean, _ = mean_of(members.flatten(end_dim=-1 - axes), self._kind)
        return mean.reshape(*members.shape[:-axes], *mean.shape[1:])

    def extra_repr(self) -> str:
        return f"{self._name}, on {self._kind.name}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        """Load a fit with the same settings. Its curve may have another number of points."""
        theirs = state.get(f"{prefix}settings")
        if theirs is not None and theirs.tolist() != self.settings.tolist():
            here, there = (bytes(side.tolist()).decode() for side in (self.settings, theirs))
            raise InputError(f"This calibrator is {here}, and cannot load one that is {there}.")
        for name in (f"fitted_{name}" for name in self._fitted):
            if (value := state.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(value.shape))
        super()._load_from_state_dict(state, prefix, *more)
