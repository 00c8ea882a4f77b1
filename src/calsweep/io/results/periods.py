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
    """List the stretches of periods that are off, the earliest first.

    Each is from `since` to `until`, which is null if it lasts. The first of a slice has the period
    in which its alarm was `raised`. `is_first` says whether it begins with the first period.
    """
    series = ["job", "source", *model_keys(periods.columns), "calibrator", "fixed_t", "within"]
    period, is_set = pl.col("period"), pl.col("value") == 1
    alarms = periods.filter(is_set, metric=ALARM).group_by(series).agg(raised=period.min())
    flags = periods.filter(metric=CHANGED).drop_nulls("value").sort("period", maintain_order=True)
    flags = flags.with_columns(
        stretch=is_set.rle_id().over(series), is_last=period == period.max().over(series)
    )
    until = pl.when(~pl.col("is_last").any()).then(period.max())
    grouped = flags.filter(is_set).group_by(*series, "stretch", maintain_order=True)
    stretches = grouped.agg(since=period.min(), until=until).join(
        alarms, series, nulls_equal=True, maintain_order="left"
    )
    raised = pl.when(pl.col("stretch") <= 1).then("raised")
    stretches = stretches.with_columns(raised=raised, is_first=pl.col("stretch") == 0)
    return stretches.sort("since", "within", maintain_order=True)
