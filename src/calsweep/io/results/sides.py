"""The two figures behind a stored difference, of which results keep only ours."""

import polars as pl

NEW, OLD = "value, new", "value, old"  # names that a key column will not have
_OF_A_FIGURE = "calibrator", "fixed_t", "slice_by", "slice", "metric", "scheme", "bins", "param"


def _figure(table: pl.DataFrame) -> list[str]:
    return [*table.columns[: table.columns.index("calibrator")], *_OF_A_FIGURE]


def with_both_sides(comparisons: pl.DataFrame, metrics: pl.DataFrame) -> pl.DataFrame:
    """Add NEW and OLD. They are null where a difference is of only some of our rows."""
    figure = [*_figure(metrics), "n"]
    ours = metrics.select(*figure, pl.col("value").alias(NEW)).unique(figure)
    both = comparisons.join(ours, figure, "left", nulls_equal=True, maintain_order="left")
    old = pl.col(NEW) - pl.col("value")
    return both.with_columns(pl.when(old.is_finite()).then(old).alias(OLD))


def with_baselines(gates: pl.DataFrame, sides: pl.DataFrame | None) -> pl.DataFrame:
    """Add the `baseline`, NEW and OLD of each check, from what `with_both_sides` gives."""
    if sides is None:
        return gates.with_columns(pl.lit(None).alias(name) for name in ("baseline", NEW, OLD))
    figure = _figure(gates)
    of_models = sides.filter(compared="model").select(*figure, "baseline", NEW, OLD)
    return gates.join(
        of_models.unique(figure), figure, "left", nulls_equal=True, maintain_order="left"
    )
