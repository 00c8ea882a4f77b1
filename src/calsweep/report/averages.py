"""Results averaged over some key columns, such as a seed."""

import polars as pl

from calsweep.config import record
from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.messages import warn
from calsweep.io.results import schema
from calsweep.io.results.frames import Results

_FIGURE = "calibrator", "fixed_t", "slice_by", "slice", "metric", "scheme", "bins", "param"


def averaged(results: Results, over: list[str]) -> Results:
    """Give each figure's mean, with the sample standard deviation to either side as its interval.

    The columns `over` are dropped, and a mean has the `job` and `source` of its first model.
    Tables that cannot be averaged are emptied.
    """
    keys = schema.model_keys(results.metrics.columns)
    for name in over:
        if name not in (*keys, "source"):
            hint = suggestion(name, keys) or f" They are {listing(keys)}."
            raise InputError(f"over={name!r}: there is no such key column.{hint}")
    identity, apart = ["job", "source", *keys], [key for key in keys if key not in over]
    models = results.metrics.select(identity).unique(maintain_order=True)
    if "source" not in over and models.select(keys).is_duplicated().any():
        if models.n_unique(["source", *apart]) == len(models):
            raise InputError(
                f"Several sources have the same {listing(keys)}. Give each a key, by a capture in "
                "PATH, or name 'source' in over too."
            )
        apart.append("source")
    require_one_config(models, results.jobs, apart, over)
    named, over = over, [name for name in over if name != "source"]
    firsts = pl.col("job", "source").first().over(apart or pl.lit(0)).name.prefix("first ")
    models = models.with_columns(firsts)

    def of_first(table: pl.DataFrame) -> pl.DataFrame:
        table = table.join(models, identity, nulls_equal=True, maintain_order="left")
        table = table.with_columns(job="first job", source="first source")
        return table.drop("first job", "first source", *over)

    value, metrics = pl.col("value"), of_first(results.metrics)
    mean = pl.when(value.is_not_null().all()).then(value.mean())
    figures = metrics.group_by(
        *(name for name in identity if name not in over), *_FIGURE, maintain_order=True
    )
    means = figures.agg(
        n=pl.sum("n"),
        value=mean,
        ci_low=mean - value.std(),
        ci_high=mean + value.std(),
        stderr=pl.len(),
    )
    warn_of_uneven(means["stderr"], named)
    means = means.with_columns(stderr=pl.lit(None, pl.Float64)).select(metrics.columns)
    emptied = {name: getattr(results, name).drop(over).clear() for name in schema.ALL_TABLES}
    kept = {"metrics": means, "gates": of_first(results.gates), "jobs": results.jobs.drop(over)}
    return Results(**emptied | kept, path=results.path)


def warn_of_uneven(counts: pl.Series, over: list[str]) -> None:
    fewest, most = counts.min(), counts.max()
    if fewest != most:
        warn([f"These are means over {fewest!s} to {most!s} values of {listing(over)}."])


def require_one_config(
    figures: pl.DataFrame, jobs: pl.DataFrame, cell: list[str], over: list[str]
) -> None:
    """Refuse a cell whose jobs differ in more than the settings that are averaged over."""
    recorded = dict(jobs.filter(status="done").select("job", "config").rows())
    for of_cell in figures.group_by(cell or pl.lit(0)).agg(pl.col("job").unique())["job"]:
        first, *others = {recorded[job] for job in of_cell}
        for other in others:
            if keys := [key for key in record.differences(first, other) if key not in over]:
                raise InputError(
                    f"The jobs that {listing(over)} would be averaged over differ in "
                    f"{listing(keys)}. Run them again with the same settings."
                )
