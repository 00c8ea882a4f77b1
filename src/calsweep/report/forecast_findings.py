"""The sentences that a report on forecasts opens with: too narrow, too wide, or off centre."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import polars as pl

from calsweep.core.errors import counted
from calsweep.data.kinds.forecasts import main_interval
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.diagnosis import SMALL, least_size, most_size, uncalibrated
from calsweep.report.findings import MOST_SLICES, UNSETTLED, Opening, after_all
from calsweep.report.remedies import where_fitted
from calsweep.report.view import View
from calsweep.report.words import figure, percent, points

_ERRORS = "quantile_error", "coverage_error"


class Faults(NamedTuple):
    """What is shown to be wrong with one model's forecasts."""

    phrases: list[str]  # such as "too narrow"
    coverage: Row | None  # of the main interval
    centre: Row | None  # the share of outcomes below the median
    errors: list[Row]


class ForecastOpening(Opening):
    def __init__(self, view: View) -> None:
        super().__init__(view)
        rows = view.of(*_ERRORS, "interval_coverage", "quantile_coverage").drop_nulls("value")
        by_model = rows.partition_by("who", as_dict=True)
        self._faults = {
            str(who): self._diagnose(uncalibrated(own), len(by_model))
            for (who,), own in by_model.items()
        }
        off = (who for who in view.worst_first if who in self._faults and self._faults[who].phrases)
        self.who = view.worst_first[0] if view.is_gated else next(off, view.worst_first[0])
        self._own = self._faults.get(self.who, Faults([], None, None, []))
        self._rows = rows.filter(who=self.who)

    def _diagnose(self, rows: pl.DataFrame, models: int) -> Faults:
        coverages, tests = rows.filter(metric="interval_coverage"), 4 * models
        coverage = next(iter(_of_the_main_interval(coverages)), None)
        centre = next(iter(rows.filter(metric="quantile_coverage", param=0.5).to_dicts()), None)
        errors = rows.filter(pl.col("metric").is_in(_ERRORS)).to_dicts()
        # At a true error of 0, all of an interval's misses are at its lower end.
        shown = {row["metric"] for row in errors if least_size(self._view, row, 2 * tests) > 0}
        of_coverage = self._side_of(coverage, coverage["param"], tests) if coverage else 0
        of_centre = self._side_of(centre, 0.5, tests) if centre else 0
        is_narrow = of_coverage < 0
        if coverage and centre and of_centre:  # a bias alone lowers the coverage
            due = _coverage_when_biased(coverage["param"], centre)
            is_narrow = self._side_of(coverage, due, tests) < 0
        holds = {
            "too narrow": is_narrow,
            # Outcomes on a quantile, as counts often are, raise the coverage but not its error.
            "too wide": of_coverage > 0 and "coverage_error" in shown,
            "off centre (too high)": of_centre > 0,
            "off centre (too low)": of_centre < 0,
        }
        phrases = [phrase for phrase in holds if holds[phrase]]
        if shown and not phrases:
            phrases = ["miscalibrated"]
        return Faults(phrases, coverage, centre, errors)

    def _side_of(self, row: Row, ideal: float, tests: int) -> int:
        """Give +1 or −1 if a share is shown to be above or below its ideal, and else 0."""
        if row["ci_low"] is None:
            return 0
        gap = row | {name: row[name] - ideal for name in ("value", "ci_low", "ci_high")}
        return (1 if gap["value"] > 0 else -1) * (least_size(self._view, gap, tests) > 0)

    def _most_error(self) -> float | None:
        return max(filter(None, (row["ci_high"] for row in self._own.errors)), default=None)

    def _claim(self) -> str:
        own, most = self._own, self._most_error()
        if most is None:
            return self._main_figure()
        if len(self._faults) > 1:
            off = sum(bool(one.phrases) for one in self._faults.values())
            after = after_all([row for one in self._faults.values() for row in one.errors])
            some = f"{off or 'None'} of {len(self._faults):,} models"
            return f"{some} {'are' if off > 1 else 'is'} shown to be miscalibrated{after}."
        after = words.after(own.errors[0]["how"])
        if own.phrases:
            return f"The forecasts are {' and '.join(own.phrases)}{after}."
        if most > UNSETTLED:
            return f"There are too few rows to tell{after}: the error may be up to {points(most)}."
        return (
            f"No miscalibration is shown overall{after}, and the error is at most {points(most)}."
        )

    def _how_far(self) -> Iterator[str]:
        own, state = self._own, " and ".join(self._own.phrases) or "not shown to be miscalibrated"
        has_intervals = self._most_error() is not None
        if has_intervals and len(self._view.worst_first) > 1:
            yield f"The details are of {self.who}, whose forecasts are {state}."
        elif has_intervals and self._view.is_gated:  # the headline is then the gate's
            is_before = self._gated and own.errors[0]["how"] == words.AS_IT_IS
            yield f"{'Before calibration' if is_before else 'Overall'}, the forecasts are {state}."
        if row := own.coverage:
            held = words.percents(row["value"], row["param"])[0]
            yield f"The {percent(row['param'])} intervals hold {held} of outcomes."
        if row := own.centre:
            yield f"The medians lie above {percent(row['value'])} of them."
        for row in own.errors[:1]:
            lead = f"On {counted(row['n'], 'forecast')}{words.after(row['how'])}"
            yield f"{lead}, {_stated(own.errors)}."

    def _where(self) -> Iterator[str]:
        """Tell the slices and the spreads whose coverage is shown to differ from the overall."""
        if not (whole := self._own.coverage):
            return
        view, same = self._view, {"who": self.who, "how": whole["how"]}
        sliced = view.of("interval_coverage", sliced=True).filter(**same, param=whole["param"])
        spreads = view.of("spread_coverage").filter(**same)
        for rows, most in (sliced, MOST_SLICES), (spreads, 2):
            for row in self._further_off(rows, whole)[:most]:
                width = f"where their width is about {words.about(row['param'])}"
                place = width if row["metric"] == "spread_coverage" else words.place(row)
                held = f"the {percent(whole['param'])} intervals hold {percent(row['value'])}"
                yield f"{words.capitalised(place)}, {held}."

    def _further_off(self, rows: pl.DataFrame, whole: Row) -> list[Row]:
        ordered = rows.drop_nulls("value").sort(-(pl.col("value") - whole["param"]).abs())
        return [
            row
            for row in ordered.to_dicts()
            if (side := self._side_of(row, whole["param"], len(rows)))
            and side == self._side_of(row, whole["value"], len(rows))
        ]

    def _under_sigma(self) -> tuple[str, list[Row]]:
        """Say whether the calibrator sigma fixes what is shown, with the errors that it leaves."""
        left = self._rows.filter(pl.col("metric").is_in(_ERRORS), how="sigma").to_dicts()
        if not (left and self._own.phrases and self._own.errors[0]["how"] == words.AS_IT_IS):
            return "", []
        view, family = self._view, 2 * len(_ERRORS) * len(self._faults)
        before = max(least_size(view, row, family) for row in self._own.errors)
        after = max(most_size(view, row, family) for row in left)
        if after >= before:
            return "That is not shown", left
        if max(least_size(view, row, family) for row in left) > SMALL:
            return "Partly", left
        return "Yes" if 2 * after <= before else "It helps", left

    def _remedy(self) -> Iterator[str]:
        answer, left = self._under_sigma()
        if answer:
            yield f"{answer}. After {words.method('sigma')}, {_stated(left)}."
            for fit in self._view.fits().filter(who=self.who).to_dicts():
                yield f"It was fitted on {where_fitted(fit)}."

    def _next_steps(self, verdict: str) -> Iterator[str]:
        view, most = self._view, self._most_error()
        if verdict == "pass":
            if self._gated:
                yield f"Serve it as it was gated, with {words.method('sigma')}."
            return
        if self._under_sigma()[0] in ("Yes", "It helps") and not self._gated:
            whom = self.who if len(view.worst_first) > 1 else "it"
            ways = "calsweep apply, or calsweep.calibrator"
            yield f"Serve {whom} with {words.method('sigma')}: {ways}."
            if view.is_gated:
                yield "If you do, gate it that way, with gate.calibrator=sigma."
        elif any(phrase.startswith("off centre") for phrase in self._own.phrases):
            yield "Correct the forecasts' bias first, as no scaling of their spread does."
        elif verdict == "fail":
            yield "Start with the first check above, and read the rows that it is about."
        is_unsettled = not (view.is_gated or self._own.phrases) and (most or 0) > UNSETTLED
        if verdict == "inconclusive" or is_unsettled:
            yield "More forecasts can settle it, unless the checks above name missing ones."
        yield from self._without_none()
        if self._own.errors and most is None:
            yield "For intervals, run again with bootstrap.resamples=1000."
        elif not view.is_gated:
            yield "For a pass or a fail, run again with a bound, such as gate.epsilon=0.05."


def _coverage_when_biased(level: float, centre: Row) -> float:
    """Give the least coverage of a normal forecast with the right σ, and this share below μ."""
    share = min(centre["ci_low"], 1 - centre["ci_high"])
    if share <= 0:
        return 0
    normal = NormalDist()
    bias, reach = normal.inv_cdf(share), normal.inv_cdf((1 + level) / 2)
    return normal.cdf(bias + reach) - normal.cdf(bias - reach)


def _stated(errors: list[Row]) -> str:
    return " and ".join(f"the {words.spelled(row['metric'])} is {figure(row)}" for row in errors)


def _of_the_main_interval(coverages: pl.DataFrame) -> list[Row]:
    if coverages.is_empty():
        return []
    return coverages.filter(param=main_interval(coverages["param"])).to_dicts()
