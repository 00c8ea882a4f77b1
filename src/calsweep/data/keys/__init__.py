"""All that a row has besides its prediction: label, weight, unit, model, slices and fold."""

import enum
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Codes, Floats, Mask, Units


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
    observed: Floats | None = None  # an outcome that is a number, such as a share of votes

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
