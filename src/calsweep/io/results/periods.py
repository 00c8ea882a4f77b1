"""The rows of the table `metrics` that are of single periods, and the alarms that they show."""

import polars as pl

from calsweep.io.results.schema import ALARM, CHANGED, JUDGED, model_keys

IS_OF_A_PERIOD = (pl.col("metric") == JUDGED).any().over("job", "slice_by")

_FIRST_FIELD = r'^(?:"(?:[^"]|"")*"|[^,]*),?'  # of a crossed slice's name, which is a line of CSV


def of_periods(metrics: pl.DataFrame) -> pl.DataFrame:
    """Select the periods' rows. `period` names the period, and `within` any slice of it.

    No key column may have a name that is made here, or by `alarms_in`.
    """
    by, value = (pl.col(name).str.replace(_FIRST_FIELD, "") for name in ("slice_by", "slice"))
    within = pl.when(by != "").then(pl.format("{}={}", by, value.replace("", "null")))
    return metrics.filter(IS_OF_A_PERIOD).with_columns(
        period=pl.col("slice").str.extract("^([^,]*)"), within=within
    )


def alarms_in(periods: pl.DataFrame) -> pl.DataFrame:
    """List the alarms, the earliest first: `since` about when, and when it was `raised`."""
    series = ["job", "source", *model_keys(periods.columns), "calibrator", "fixed_t", "within"]

    def first_with(flag: str) -> pl.Expr:
        return pl.col("period").filter(pl.col("metric") == flag, pl.col("value") == 1).min()

    alarms = periods.group_by(series, maintain_order=True).agg(
        since=first_with(CHANGED), raised=first_with(ALARM)
    )
    return alarms.drop_nulls("raised").sort("raised", "within", maintain_order=True)
