"""Results as reports need them: each model under one short name, and the worst first."""

import contextlib
import datetime
import os
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from calsweep.config import record
from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.messages import LONGEST_NAME, clipped
from calsweep.core.settings import GateSettings
from calsweep.data.kinds import KINDS
from calsweep.data.kinds.forecasts import Forecast
from calsweep.gate.rules import WORSE_BY, rules_of
from calsweep.io.results.frames import Results
from calsweep.io.results.periods import of_periods
from calsweep.io.results.schema import WHOLE, model_keys
from calsweep.io.results.sides import with_baselines, with_both_sides
from calsweep.io.results.text import Row, key_text
from calsweep.report.leaderboard import severity
from calsweep.report.words import AS_IT_IS, UNWEIGHTED
from calsweep.studies import HIGHER_IS_BETTER

IS_WHOLE = (pl.col("slice_by") == WHOLE) & (pl.col("slice") == WHOLE)
HAS_HIGHEST_PARAM = pl.col("param").eq_missing(pl.max("param"))
SLICE_NAME = pl.format("{}={}", "slice_by", pl.col("slice").fill_null("null"))

_COMBINED = {"judges": "the panel", "routing": "the router"}

_WITH_OUTCOMES = {kind.name for kind in KINDS if "pass_mark" in kind.settings}
_FORECASTS = {kind.name for kind in KINDS if issubclass(kind, Forecast)}
_HEADLINES = (
    *("quantile_error", "coverage_error", "crps", "wis"),
    *("weighted_ece", "ece", "rmsce", "mce", "smooth_ece", "brier", "nll", "accuracy"),
)
_USUAL_BINS = 15
_ISO_DATE = r"^\d{4}-\d\d(-\d\d([ T].*)?)?$"
_HIGHER = 1.25  # times the ECE in equal widths, beyond which those hide too much


class View:
    """The result tables, with `who` for the model and `how` for the calibrator.

    Key columns have plain names, so that none can meet a column made here.
    """

    def __init__(self, results: Results, where: Mapping[str, Any] | None = None) -> None:
        columns = results.metrics.columns
        self.keys = {name: f"_{at}" for at, name in enumerate(model_keys(columns))}
        self.where = dict(where or {})
        require_columns(self.where, [*columns, "compared", *results.metrics["slice_by"].unique()])
        self._identity = ["job", "source", *self.keys.values()]
        done = results.jobs.filter(status="done")
        self.configs = {job: record.settings_in(text) for job, text in done["job", "config"].rows()}
        self.targets = dict(done["job", "target"].rows())
        self.kinds = dict(done["job", "input_kind"].rows())
        self.is_of_forecasts = set(self.kinds.values()) <= _FORECASTS
        gates = (GateSettings(**config["gate"]) for config in self.configs.values())
        self.is_gated = any(map(rules_of, gates))
        # A model with no row left has a verdict, and no figures.
        named = (table.rename(self.keys) for table in (results.metrics, results.gates))
        self._models = self._named(pl.concat(table.select(self._identity) for table in named))
        self.metrics, self.bins, self.comparisons, self.gates = map(
            self._tidy, (results.metrics, results.bins, results.comparisons, results.gates)
        )
        self.comparisons = with_both_sides(self.comparisons, self.metrics)
        self.gates = with_baselines(self.gates, self.comparisons)
        self.periods = of_periods(self.metrics)
        self._results, self.jobs = results, done
        self._by_log_odds = self._jobs_by_log_odds()
        if self.where and self.metrics.is_empty():
            wanted = listing(f"{name}={value}" for name, value in self.where.items())
            raise InputError(f"No results have {wanted}.")
        jobs = self.metrics.group_by("metric", maintain_order=True).agg(pl.n_unique("job"))
        present = jobs.filter(pl.col("job") == pl.max("job"))["metric"].to_list()
        self.headline: str = next((name for name in (*_HEADLINES, *present) if name in present), "")
        # Where only some rows were verified, the weighted figures stand for them all.
        self.weighted = "weighted_" if self.headline in UNWEIGHTED else ""
        self.worst_first: list[str] = []
        self.worst_first = self._worst_first()
        self.sweep_key = self._sweep_key()

    def in_sweep_order(self, rows: pl.DataFrame) -> pl.DataFrame:
        assert self.sweep_key
        first = self.keys[self.sweep_key]
        others = (column for column in self.keys.values() if column != first)
        return rows.sort(first, *others, nulls_last=True, maintain_order=True)

    def named(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add `who` to a table whose key columns have their plain names."""
        return table.join(
            self._models, self._identity, "left", nulls_equal=True, maintain_order="left"
        )

    def of(
        self,
        *metrics: str,
        table: pl.DataFrame | None = None,
        sliced: bool = False,
        every_binning: bool = False,
        with_periods: bool = False,
    ) -> pl.DataFrame:
        """Select metrics under each job's usual binning, the worst model first. They are of the
        whole, or of slices if those were asked for."""
        rows = (self.metrics if table is None else table).filter(
            pl.col("metric").is_in(metrics) if metrics else True
        )
        has_chosen = bool({"slice", "slice_by"} & self.where.keys())
        if sliced or not has_chosen:
            rows = rows.filter(~IS_WHOLE if sliced else IS_WHOLE)
        if sliced and not (has_chosen or with_periods):
            rows = rows.join(self.periods, ["job", "slice_by"], "anti", maintain_order="left")
        is_preferred = pl.col("job").is_in(self._by_log_odds)
        scheme = pl.when(is_preferred).then(pl.lit("logit")).otherwise(pl.lit("width"))
        distance = (pl.col("bins") - _USUAL_BINS).abs() + (pl.col("scheme") != scheme) / 2
        usual_bins = pl.col("bins").get(distance.arg_min()).over("job", "metric")
        usual_scheme = pl.col("scheme").get(distance.arg_min()).over("job", "metric")
        is_usual = pl.col("bins").eq_missing(usual_bins) & pl.col("scheme").eq_missing(usual_scheme)
        places = {who: place for place, who in enumerate(self.worst_first)}
        place = pl.col("who").replace_strict(places, default=len(places), return_dtype=pl.Int64)
        return rows.filter(is_usual | every_binning).sort(place, maintain_order=True)

    def judged(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keep each figure under one calibrator: the gate's, or else the first."""
        figure = ["who", "slice_by", "slice", "metric", "scheme", "bins", "param"]
        is_chosen = self.is_of_the_gates_calibrator()
        kept = rows.filter(is_chosen | ~is_chosen.any().over(figure)) if len(rows) else rows
        return kept.unique(figure, keep="first", maintain_order=True)

    def is_of_the_gates_calibrator(self) -> pl.Expr:
        names = {job: config["gate"]["calibrator"] for job, config in self.configs.items()}
        of_job = pl.col("job").replace_strict(names, default=None, return_dtype=pl.String)
        return pl.col("calibrator") == of_job

    def reliability_bins(self, scheme: str | None = None) -> pl.DataFrame:
        bins = self.bins.filter(scheme=scheme) if scheme else self.bins
        return self.of(table=bins.with_columns(metric=pl.lit("ece"), param=pl.lit(0)))

    def logged_abstentions(self) -> pl.DataFrame:
        """Select the rates of the models that did abstain. A simulated rate has a threshold."""
        return self.of("abstention_rate").filter(pl.col("param").is_null(), pl.col("value") > 0)

    def fits(self) -> pl.DataFrame:
        """Select each calibrator's fit on all of its rows."""
        fits = self._results.calibrators.filter(pl.col("held_out_fold").is_null())
        return self.named(fits.filter(pl.col("calibrator") != "none").rename(self.keys))

    def account(self) -> pl.DataFrame:
        return self._results.account.rename(self.keys)

    def confident_errors(self) -> pl.DataFrame:
        errors = self.named(self._results.confident_errors.rename(self.keys))
        return errors.with_columns(_clipped(errors["unit"]))

    def is_by_truth(self, row: Row) -> bool:
        """Whether a slice is picked by the label or the outcome, and so has a gap in any model."""
        data = self.configs[row["job"]]["data"]
        is_marked = self.kinds[row["job"]] in _WITH_OUTCOMES and not data["prediction"]
        truths = {data["correct" if is_marked else "label"], data.get("judge")}
        return not truths.isdisjoint(row["slice_by"].split(","))

    def without_truths(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop the slices that `is_by_truth`."""
        slicings = rows.unique(["job", "slice_by"]).to_dicts()
        by_truth = [row["slice_by"] for row in slicings if self.is_by_truth(row)]
        return rows.filter(~pl.col("slice_by").is_in(by_truth))

    def checks(self) -> pl.DataFrame:
        """Select the checks that bind, and the others of the gate's calibrator."""
        return self.gates.filter(pl.col("binding") | self.is_of_the_gates_calibrator())

    def bounds(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keep the rows that a rule holds, each with its `bound`."""
        figure = ["who", "slice_by", "slice", "metric", "param"]
        bounds = self.gates.filter(pl.col("rule") != WORSE_BY).select(*figure, "bound")
        return rows.join(bounds.unique(), figure, nulls_equal=True)

    def _jobs_by_log_odds(self) -> list[str]:
        """Find the jobs whose bins of log-odds hold rare events, or show a higher ECE."""

        def largest(scheme: str) -> pl.Expr:
            return pl.col("value").filter(pl.col("scheme") == scheme).max().over("who", "how")

        eces = self.metrics.filter(IS_WHOLE, metric="ece")
        higher = eces.filter(largest("logit") > _HIGHER * largest("width"))
        bins, weight = self.bins.filter(IS_WHOLE), pl.col("weight")
        holds_most = 2 * weight > weight.sum().over("who", "how", "scheme", "bins")
        rare = bins.filter(holds_most, scheme="width", bin=0)
        return list({*higher["job"], *rare["job"]} & set(bins.filter(scheme="logit")["job"]))

    def _tidy(self, table: pl.DataFrame) -> pl.DataFrame:
        calibrator = pl.col("calibrator").replace("none", AS_IT_IS)
        how = pl.coalesce(pl.format("T={}", "fixed_t"), calibrator)
        rows = self.named(chosen(table, self.where).rename(self.keys))
        names = (_clipped(rows[name]) for name in ("slice", "baseline") if name in rows.columns)
        return rows.with_columns(*names, how=how)

    def _named(self, identities: pl.DataFrame) -> pl.DataFrame:
        models = identities.unique(maintain_order=True)
        telling = {name: own for name, own in self.keys.items() if models[own].n_unique() > 1}
        telling = telling or dict(self.keys if len(models) == 1 else {})
        needs_source = not telling or models.n_unique(list(telling.values())) < len(models)
        root = os.path.dirname(os.path.commonprefix(models["source"].to_list()))
        names = []
        for row in models.iter_rows(named=True):
            parts = [row["source"].removeprefix(root).lstrip("/")] if needs_source else []
            config = self.configs[row["job"]]
            parts += [_key_label(name, row[column], config) for name, column in telling.items()]
            names.append(", ".join(map(clipped, parts)))
        who = pl.col("who")
        again = pl.format("{} ({})", who, who.cum_count().over("who"))
        models = models.with_columns(who=pl.Series(names, dtype=pl.String))
        return models.with_columns(who=pl.when(who.is_duplicated()).then(again).otherwise(who))

    def _sweep_key(self) -> str | None:
        """Find the numeric key with the most values, such as the training step."""
        counts = {
            name: self.metrics[column].drop_nulls().n_unique()
            for name, column in self.keys.items()
            if self.metrics[column].dtype.is_numeric() and not is_seed(name)
        }
        return max((n for n in counts if counts[n] > 1), key=counts.__getitem__, default=None)

    def _worst_first(self) -> list[str]:
        """Order the models by their worst verdict, and then by the headline metric."""
        verdicts = self.gates.filter("binding").group_by("who").agg(severity=severity().max())
        value = -pl.col("value") if self.headline in HIGHER_IS_BETTER else pl.col("value").abs()
        figures = self.judged(self.of(self.headline)).group_by("who").agg(value.max())
        everyone = self.metrics.select("who").unique(maintain_order=True)
        for known in verdicts, figures:
            everyone = everyone.join(known, "who", "left", maintain_order="left")
        badness = "severity", "value"
        ordered = everyone.sort(badness, descending=True, nulls_last=True, maintain_order=True)
        return ordered["who"].to_list()


def _clipped(names: pl.Series) -> pl.Series:
    long = names.filter(names.str.len_chars() > LONGEST_NAME).unique()
    return names.replace({name: clipped(name) for name in long}) if len(long) else names


def require_columns(names: Iterable[str], columns: list[str]) -> None:
    for name in names:
        if name not in columns:
            hint = suggestion(name, columns)
            raise InputError(f"There is no column {name!r} to choose by.{hint}")


def chosen(table: pl.DataFrame, where: Mapping[str, Any]) -> pl.DataFrame:
    """Keep the rows with that value, or one of that list, in each column that the table has."""
    for name in where.keys() & set(table.columns):
        if table[name].dtype.is_nested():
            raise InputError(f"The column {name!r} holds lists, and cannot be chosen by.")
        wanted, values = set(map(_comparable, as_list(where[name]))), table[name].unique()
        is_wanted = [_comparable(value) in wanted for value in values.to_list()]
        kept = values.filter(pl.Series(is_wanted, dtype=pl.Boolean))
        table = table.filter(pl.col(name).is_in(kept.implode(), nulls_equal=True))
    return table


def _comparable(value: Any) -> Any:
    """Make dates, times and their ISO spellings equal, and so for paths and their text."""
    if isinstance(value, datetime.date) or re.match(r"\d{4}-\d\d-\d\d", str(value)):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(str(value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def on_an_axis(values: pl.Series) -> pl.Series | None:
    """Give numbers as they are, and dates or their ISO spellings as times. Others have no place."""
    if values.dtype.is_numeric():
        return values
    if values.dtype == pl.String and values.drop_nulls().str.contains(_ISO_DATE).all():
        whole = values.str.replace(r"^\d{4}-\d\d$", "$0-01").str.slice(0, 19).str.replace("T", " ")
        whole = whole.str.replace(r"^.{10}$", "$0 00:00").str.replace(r"^.{16}$", "$0:00")
        times = whole.str.to_datetime("%F %T", strict=False)
        return times if times.null_count() == values.null_count() else None
    is_time = values.dtype in (pl.Date, pl.Datetime)
    return values.cast(pl.Datetime("us")) if is_time else None


def unfixed(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the fixed temperatures, which have a picture of their own, unless they are all."""
    others = rows.filter(pl.col("calibrator") != "fixed")
    return others if len(others) else rows


def is_seed(key: str) -> bool:
    """Whether a key only numbers repeats, so that its order means nothing."""
    return key.lower().endswith(("seed", "fold")) or key.lower() in ("run", "trial", "repeat")


def combined_names(*configs: dict[str, Any]) -> list[str]:
    """Name the answers that the studies of these jobs combine from all models."""
    studies = {study for config in configs for study in config["studies"]}
    return [name for study, name in _COMBINED.items() if study in studies]


def _key_label(name: str, value: object, config: dict[str, Any]) -> str:
    """Write a key's value. A model's name stands alone; a number or a setting needs its key."""
    combined = combined_names(config)
    if value is None and combined and name == config["data"]["agent"]:
        return combined[0]
    is_setting = name.removeprefix("key_").partition(".")[0] in config
    is_name = isinstance(value, str) and value.strip(string.digits) and not is_setting
    return str(value) if is_name else f"{name}={key_text(value)}"


def as_list(values: Any) -> list[Any]:
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    return list(dict.fromkeys([values] if is_single else values))
