"""Tables that stay on a card for a whole pass, and kernels' arguments for them. See tables.cuh."""

import itertools
import math
from typing import Self

import torch

from calsweep.kernels.cuda import driver
from calsweep.kernels.cuda.launch import Argument, blocks, launch
from calsweep.kernels.cuda.program import Program
from calsweep.kernels.rows import RowKeys, check_keys
from calsweep.kernels.tables import DerivativeTables, Layout, ScoreTables, Shape, Table

PROGRAM = Program.of("sums.cu")
_LIMB_BITS = 26
_FEWEST_SLOTS = 512  # with fewer, atomics would queue at the same words


def _exponent(value: float) -> int:
    """Of the greatest power of two that is not above the value."""
    return math.frexp(value)[1] - 1


def _dimensions(shape: Shape) -> tuple[int, int, int, int]:
    slots, bits = sum(shape.sizes), _exponent(shape.greatest) + 1 - _exponent(shape.finest)
    copies = 1 << _exponent(max(1, _FEWEST_SLOTS / slots))
    return slots, math.ceil(bits / _LIMB_BITS) + 2, shape.width, copies


class CardTables:
    MOST_ROWS = 2 ** (63 - _LIMB_BITS)  # more could overflow a limb's word

    def __init__(self, shape: Shape, words: torch.Tensor) -> None:
        self._words, self._finest, self.sizes = words, _exponent(shape.finest), shape.sizes
        self._starts = list(itertools.accumulate(shape.sizes, initial=0))
        starts, (_, limbs, width, copies) = torch.tensor(self._starts, device="cpu"), words.shape
        there = driver.upload(starts, words.device)
        self.arguments: list[Argument] = [words, there, copies, limbs - 2, width, self._finest]

    @classmethod
    def empty(cls, shape: Shape, device: torch.device) -> Self:
        return cls(shape, torch.zeros(_dimensions(shape), dtype=torch.int64, device=device))

    @staticmethod
    def bytes_of(shape: Shape) -> int:
        return 8 * math.prod(_dimensions(shape))

    def read(self) -> list[Table]:
        """Round the sums to float64 on the card, and wait for them."""
        slots, limbs, width, copies = self._words.shape
        words = self._words.sum(3) if copies > 1 else self._words
        sums = torch.empty((slots, width), dtype=torch.float64, device=words.device)
        given = words, slots, limbs - 2, width, self._finest, sums
        launch(PROGRAM, "round_sums", (blocks(slots * width),), *given)
        terms = driver.download([sums])[0].numpy()
        return [Table(None, terms[start:stop]) for start, stop in itertools.pairwise(self._starts)]


def table_arguments(tables: object) -> list[Argument]:
    if not isinstance(tables, CardTables):
        raise TypeError("the tables are not on a card")
    return tables.arguments


NO_SCORE_TABLES: list[Argument] = [None, 0, 0, *[None, None, 0, 0, 0, 0] * 2, None, 0, None, None]
NO_SCORE_TABLES += [None, 0, 0]
NO_DERIVATIVE_TABLES: list[Argument] = [*[None, None, 0, 0, 0, 0] * 2, None, None, None]


def score_arguments(tables: ScoreTables, betas: int) -> list[Argument]:
    """SCORE_TABLE_PARAMETERS."""
    if len(tables.cuts) != betas:
        raise ValueError("the tables need cuts for each β")
    return [
        *(tables.cuts, tables.cuts.shape[1], float(tables.most_nll)),
        *table_arguments(tables.means),
        *table_arguments(tables.bins),
        *(tables.worst_nll, tables.worst_nll.shape[1], tables.infinite_nll, tables.faults),
        *(tables.errors, tables.errors.shape[1], tables.is_of_class_1),
    ]


def derivative_arguments(tables: DerivativeTables, betas: torch.Tensor) -> list[Argument]:
    """DERIVATIVE_TABLE_PARAMETERS."""
    arguments = [*table_arguments(tables.groups), *table_arguments(tables.slopes)]
    assert isinstance(tables.groups, CardTables)
    if (len(tables.impossible), len(tables.groups.sizes)) != betas.shape:
        raise ValueError("the tables need a slot for each group and β")
    return [*arguments, tables.steepest, tables.impossible, tables.faults]


def key_arguments(keys: RowKeys, rows: int, models: int, layout: Layout | None) -> list[Argument]:
    """KEY_PARAMETERS. Without a layout, no rows are summed, and every row is chosen."""
    if layout is None:
        keys, layout = keys._replace(chosen=None, slices=None), Layout((models,), 1, 0, None)
    check_keys(keys, rows, layout.slices, models)
    counts = None
    if layout.slices[1:]:
        counts = driver.upload(torch.tensor(layout.slices[1:], device="cpu"), keys.labels.device)
    read = keys[:-1]  # all but `observed`
    given = (key.contiguous() if isinstance(key, torch.Tensor) else key for key in read)
    return [*given, rows, models, len(layout.slices), counts, layout.buckets, layout.seed]
