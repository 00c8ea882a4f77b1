"""Launchers of sums.cu."""

from torch import Tensor

from calsweep.kernels.cuda.launch import blocks, launch
from calsweep.kernels.cuda.tables import (
    PROGRAM,
    derivative_arguments,
    key_arguments,
    score_arguments,
    table_arguments,
)
from calsweep.kernels.rows import ORDERS, SCORES, Derivatives, RowKeys
from calsweep.kernels.tables import (
    ColumnTables,
    DerivativeTables,
    ScoreTables,
    check_cells,
    check_terms,
)


def add_scores(scores: Tensor, invalid: Tensor, keys: RowKeys, tables: ScoreTables) -> None:
    count, rows, layout = len(tables.cuts), len(invalid), tables.layout
    check_terms(scores, (count, len(SCORES), rows), invalid)
    given = scores.contiguous(), invalid.contiguous(), count
    more = *key_arguments(keys, rows, layout.slices[0], layout), *score_arguments(tables, count)
    launch(PROGRAM, "add_scores", (blocks(rows),), *given, *more)


def add_derivatives(
    derivatives: Derivatives, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    count, rows = betas.shape[1], len(derivatives.invalid)
    check_terms(derivatives.terms, (count, ORDERS, rows), *derivatives[1:])
    given = [each.contiguous() for each in (*derivatives, betas.double())]
    of_keys = key_arguments(keys, rows, len(betas) // keys.fold_count, tables.layout)
    more = *of_keys, *derivative_arguments(tables, betas)
    launch(PROGRAM, "add_derivatives", (blocks(rows),), *given, count, *more)


def add_columns(
    columns: Tensor,
    cells: Tensor | None,
    invalid: Tensor | None,
    keys: RowKeys,
    tables: ColumnTables,
) -> None:
    rows, layout = len(keys.labels), tables.layout
    check_terms(columns, (tables.columns, rows), invalid)
    check_cells(cells, rows)
    given = (None if each is None else each.contiguous() for each in (columns, cells, invalid))
    more = *key_arguments(keys, rows, layout.slices[0], layout), *table_arguments(tables.sums)
    launch(PROGRAM, "add_columns", (blocks(rows),), *given, tables.columns, tables.cells, *more)
