"""What a file of labels says of the rows that it is joined to."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Codes, Mask, Units


class Listing(NamedTuple):
    name: str  # of the file
    key: Sequence[str]  # the columns that rows are joined on; none if by position
    columns: Collection[str]  # that it gives, and so those that an absent row has
    truth: str | None  # the file's name for its labels or outcomes, if those are taken from it
    absent: int = 0  # rows that it lists, with no prediction. They follow the source's own
    has_repeats: bool = False  # whether a model has several predictions for any of its rows
    # For each of this rank's rows: how many of its model's rows have the same row in the file, or 0
    # if the file does not list it. None if that is 1 for every row.
    repeats: Codes | None = None
    rows_an_example: int = 1
    listed_share: float = 1  # of the source's rows

    def repeats_of(self, rows: Units) -> Codes:
        """Give `repeats` for rows by their numbers. It is 1 for an absent one."""
        assert self.repeats is not None
        examples = rows // self.rows_an_example
        return np.where(examples < len(self.repeats), self.repeats.take(examples, mode="clip"), 1)

    def unlisted(self, rows: Units) -> Mask:
        return np.asarray(self.repeats_of(rows) == 0)
