"""All that a row has besides its prediction: label, weight, unit, model, slices and fold."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from calsweep.read.columns import Codes, Indices, Mask

Floats = npt.NDArray[np.float64]
Units = npt.NDArray[np.int64]
Arrays = TypeVar("Arrays")


class Role(enum.IntEnum):
    """How a row is used. When cross-fitting, the evaluated rows are the fit rows too."""

    EVALUATED = 0
    FIT = 1
    UNSCORED = 2  # would be evaluated, but has no answer, or under some studies no label
    UNLABELLED = 3  # the same, in another split
    REJECTED = 4  # would be evaluated, but for a bad key
    REJECTED_ELSEWHERE = 5
    IGNORED = 6


@dataclass(frozen=True)
class Keys:
    row: npt.NDArray[np.int64]  # its number in the source
    role: npt.NDArray[np.int8]
    label: Codes
    model: Codes
    unit: Units  # the same number in every file
    weight: Floats | None
    truth: Units | None = None  # the true class, where `label` only says right or wrong
    abstained: Mask | None = None
    unanswered: Mask | None = None
    fold: npt.NDArray[np.int8] | None = None
    slices: tuple[Codes, ...] = ()  # its slice under each slicing but the first, which is `model`
    nll_among_others: Floats | None = None  # see InputKind
    share: Floats | None = None  # under data.fractional, P(class 1); `label` is it rounded

    def __len__(self) -> int:
        return len(self.row)

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def answered(self) -> Mask:
        return np.ones(len(self), np.bool_) if self.abstained is None else ~self.abstained

    @property
    def has_answer(self) -> Mask:
        """Whether it neither abstained nor went unanswered."""
        return self.answered if self.unanswered is None else self.answered & ~self.unanswered

    @property
    def is_blank(self) -> Mask:
        """The rows that abstained or went unanswered, and so count in accuracy without a score."""
        return self.has_role(Role.UNSCORED) & ~self.has_answer

    def successes_without_scores(self, has_classes: bool, credits_handoffs: bool) -> Mask:
        """The blank rows whose outcome makes them right. Beside classes, a label is no outcome."""
        is_credited = self.answered | credits_handoffs
        return np.asarray(self.is_blank & (self.label == 1) & is_credited & (not has_classes))

    def has_role(self, *roles: Role) -> Mask:
        chosen: Mask = self.role == int(roles[0])
        for role in roles[1:]:
            chosen |= self.role == int(role)
        return chosen

    def slice_codes(self, slicing: int) -> Codes:
        return self.slices[slicing - 1] if slicing else self.model


def as_index(chosen: Mask) -> slice | Indices:
    """A slice if the chosen rows are consecutive, which then need no copy."""
    count, first = np.count_nonzero(chosen), int(chosen.argmax()) if len(chosen) else 0
    is_run = chosen[first : first + count].all()
    return slice(first, first + count) if is_run else np.flatnonzero(chosen)


def take(arrays: Arrays, rows: slice | Indices | Mask) -> Arrays:
    """The same rows of every array in a dataclass, tuple or dict."""
    is_mask = isinstance(rows, np.ndarray) and rows.dtype == np.bool_
    index = as_index(cast(Mask, rows)) if is_mask else rows
    return cast(Arrays, map_arrays(lambda array: array[index], arrays))


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """The rows of several dataclasses, tuples or dicts of arrays, end to end."""
    if len(parts) == 1:
        return parts[0]
    joined: dict[tuple[int, ...], Any] = {}  # what is one array in every part stays one

    def join(*arrays: Any) -> Any:
        if (key := tuple(map(id, arrays))) not in joined:
            joined[key] = np.concatenate(arrays)
        return joined[key]

    return cast(Arrays, map_arrays(join, *parts))


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    first = nests[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: map_arrays(function, *(nest[name] for nest in nests)) for name in first}
    if isinstance(first, tuple):
        members = (map_arrays(function, *members) for members in zip(*nests, strict=True))
        return getattr(first, "_make", tuple)(members)
    if dataclasses.is_dataclass(first):
        return cast(Any, type(first))(**map_arrays(function, *map(vars, nests)))
    return function(*nests)
