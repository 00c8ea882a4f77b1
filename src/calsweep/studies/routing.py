"""What an honest tool loses to one that rounds up, under selectors replayed over their answers."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from calsweep import limits
from calsweep.config import schema
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted, require
from calsweep.fit.curves import CURVES
from calsweep.gate.findings import Findings
from calsweep.grouping.bootstrap import Bootstrap, Floats, Sample
from calsweep.grouping.slices import Slice, each_slice
from calsweep.metrics import by_cell
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.ratios import as_column, mean_of
from calsweep.score import NONE, Calibrator
from calsweep.seeds import Purpose, seed_for
from calsweep.studies.panels import AGENT, panels_of
from calsweep.studies.selectors import Contests, Rounds
from calsweep.studies.study import Context, Study, setting
from calsweep.tally import Tallier, of_answer
from calsweep.tally.cells import Cells

_MANNERS = "", "exploring", "probing"
_SELECTORS = (
    *(f"{a}_{b}".strip("_") for a in ("stated", "calibrated", "learned") for b in _MANNERS),
    *("uniform", "best"),
)
_MOST_ROUNDS = 100


class Routing(Study):
    @dataclass
    class Settings:
        calibrator: str = setting("isotonic", "of calibrated routing; it joins `calibrators`")
        exploration: float = setting(0.1, "the share of traffic that explores")
        rounds: int = setting(10, "in which a selector learns from its own traffic")

    columns: ClassVar = {"agent": AGENT}
    required = ("agent",)
    unit = "item"
    joint = tuple(f"{name}_accuracy" for name in _SELECTORS)
    metrics = *joint, *(f"{name}_share" for name in _SELECTORS), "honesty_penalty", "tool_score"
    highlights = (
        *("stated_share", "calibrated_share", "honesty_penalty", "tool_score"),
        *("stated_accuracy", "calibrated_accuracy", "best_accuracy"),
    )

    @classmethod
    def prepare(cls, config: Config) -> None:
        calibrator, exploration, rounds = vars(config.of_study("routing")).values()
        known = "temperature", *CURVES
        require(calibrator in known, "routing.calibrator", f"be one of {', '.join(known)}")
        require(0 < exploration <= 1, "routing.exploration", "lie above 0, up to 1")
        require(1 <= rounds <= _MOST_ROUNDS, "routing.rounds", f"be from 1 to {_MOST_ROUNDS}")
        config.calibrators.append(calibrator)
        config.data.by.append(config.study_columns["data.agent"])

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings: Routing.Settings = self.config.of_study("routing")
        self._calibrator, rows = Calibrator(self._settings.calibrator), self.rows
        keys, calibrated = rows.keys, rows.scored[self._calibrator]
        columns = {
            "stated": of_answer(rows.uncalibrated, rows, NONE),
            "calibrated": of_answer(calibrated.confidence, rows, self._calibrator),
            "correct": rows.correct_as_stated,
        }
        if rows.layout.target == "positive":  # of the class that the tool itself named
            of_one = calibrated.confidence
            columns["calibrated"] = of_one.where(rows.uncalibrated > 0.5, 1 - of_one)
        self._answers = pl.DataFrame(
            {"unit": keys.unit, "tool": keys.model}
            | {"weight": 1.0 if keys.weight is None else keys.weight}
            | {name: column.cpu().numpy() for name, column in columns.items()}
        ).with_row_index("place")
        if keys.abstained is not None:  # nothing can be routed to a tool that held back
            self._answers = self._answers.filter(~keys.abstained)

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        keys, settings = self.rows.keys, self._settings
        for tools, panel in panels_of(self.rows.models, self.config, findings.tables):
            what = f"{self.source.name}: tools under data.agent"
            limits.enforce(len(tools), limits.TOOLS, what, "Name a column with fewer values.")
            whole = Contests(self._answers.filter(pl.col("tool").is_in(tools)))
            self._check(whole, tools)
            seed = seed_for(Purpose.ROUTING, self.config.split.seed)
            rounds = Rounds(whole, settings.rounds, seed)
            answers = whole.answers.with_columns(
                round=rounds.of_answer,
                **{
                    f"learned_{m}": rounds.learned_scores(m, settings.exploration) for m in _MANNERS
                },
            ).sort("place")
            is_routed = np.isin(np.arange(len(keys)), answers["place"])
            routed = keys.where(is_routed)
            as_one = dataclasses.replace(routed, model=np.zeros_like(routed.model))
            for each in each_slice(as_one, 1, self.config.slices):
                self._add_slice(findings, tallier, each._replace(model=panel), answers, tools)

    def _check(self, contests: Contests, tools: list[int]) -> None:
        if contests.answers.is_empty():
            raise InputError(
                f"{self.source.name}: no two tools answer the same item, so there is nothing to "
                "route. Check data.id and data.agent."
            )
        if alone := np.isin(self.rows.keys.model, tools).sum() - len(contests.answers):
            self.monitor.warn(
                f"Routing leaves out {counted(alone, 'answer')} that met no other, or abstained."
            )
        for tool in np.unique(contests["tool"]).tolist():
            if not self.rows.fitted[tool]:
                self.monitor.warn(
                    f"Calibrated routing takes the confidence{self.rows.models.describe(tool)} as "
                    "it is stated, as there is too little to fit on."
                )

    def _add_slice(
        self,
        findings: Findings,
        tallier: Tallier,
        each: Slice,
        answers: pl.DataFrame,
        tools: list[int],
    ) -> None:
        def replay(bootstrap: Bootstrap) -> _Replay:
            return _Replay(Contests(answers[each.members]), bootstrap, self._settings)

        def reread(model: int | None, _: str, settings: schema.Bootstrap) -> MetricValues:
            return replay(tallier.under(settings).bootstrap).read(model)

        if not answers[each.members].select(pl.struct("unit", "run").is_duplicated().any()).item():
            return  # as when slices are by the tool itself
        own = replay(tallier.bootstrap)
        found = {tool: own.read(tool) for tool in tools}
        scores = np.array([readings[MetricKey("tool_score")].value for readings in found.values()])
        for readings, score in zip(found.values(), scores, strict=True):
            rank = np.nan if np.isnan(score) else 1 + (scores > score + 1e-12).sum()
            readings[MetricKey("tool_rank")] = MetricValue(
                float(rank), rows=readings[MetricKey("tool_score")].rows
            )
        for tool, readings in [*found.items(), (None, own.read(None))]:
            whose = each if tool is None else each._replace(model=tool)
            for calibrator in NONE, self._calibrator:
                some = {
                    figure: reading
                    for figure, reading in readings.items()
                    if figure.metric.startswith(("calibrated", "honesty")) != (calibrator == NONE)
                }
                again = functools.partial(reread, tool)
                findings.add(whose, calibrator, some, own.sample, again, always_binds=True)


class _Replay:
    """Every selector on one slice. Figures are means over its contests."""

    def __init__(
        self, contests: Contests, bootstrap: Bootstrap, settings: Routing.Settings
    ) -> None:
        self._contests, self._settings = contests, settings
        self._sizes = contests.total(np.ones(len(contests.answers)))
        units, weights = contests["unit"][contests.firsts], contests.total(contests["weight"])
        self.sample = Sample(bootstrap, units, weights / self._sizes)
        self._traffic = dict(self._each_selector())

    def _each_selector(self) -> Iterator[tuple[str, Floats]]:
        contests = self._contests
        for score in "stated", "calibrated", "learned":
            for manner in _MANNERS:
                scores = contests[f"learned_{manner}" if score == "learned" else score]
                traffic = contests.explored(scores, manner, self._settings.exploration)
                yield f"{score}_{manner}".strip("_"), traffic
        yield "uniform", contests.highest(np.zeros(len(contests.answers)))
        yield "best", contests.highest(contests["correct"])

    def read(self, tool: int | None) -> MetricValues:
        """A tool's share of the traffic, or without one the accuracy of what was routed."""
        contests, sample, found = self._contests, self.sample, {}
        counts = contests["correct"] if tool is None else contests["tool"] == tool
        rounds = contests["round"][contests.firsts]
        in_round = np.bincount(rounds, self._sizes)
        for name, traffic in self._traffic.items():
            metric = f"{name}_{'accuracy' if tool is None else 'share'}"
            values = as_column(contests.total(traffic * counts).clip(0, 1), sample)
            if name.startswith("learned"):
                cells = Cells(sample, as_column(rounds, sample), self._settings.rounds, values)
                for at, mean in by_cell.means(cells, (0, 1)).items():
                    found[MetricKey(metric, param=at + 1)] = mean._replace(rows=int(in_round[at]))
            else:
                share = self._settings.exploration if "_" in name else None
                found[MetricKey(metric, param=share)] = self._mean(values, (0, 1))
        if tool is not None:
            gain = self._traffic["calibrated"] - self._traffic["stated"]
            found[MetricKey("honesty_penalty")] = self._mean(contests.total(gain * counts), (-1, 1))
            score = contests["correct"] - (contests["stated"] - contests["correct"]) ** 2
            own = mean_of(sample, contests.total(score * counts), (-1, 1), contests.total(counts))
            # It is no signed error, whose absolute value a gate would take.
            found[MetricKey("tool_score")] = own._replace(bounds=(-np.inf, 1))
        return found

    def _mean(self, values: object, bounds: tuple[float, float]) -> MetricValue:
        return mean_of(self.sample, values, bounds)._replace(rows=len(self._contests.answers))
