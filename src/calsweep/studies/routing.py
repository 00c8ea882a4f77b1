"""What an honest tool loses to one that rounds up, under selectors replayed over their answers."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from calsweep.calibrate.curves import CURVES
from calsweep.core import limits
from calsweep.core.arrays import Floats, Indices
from calsweep.core.errors import InputError, counted, require
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, PLAIN_ANSWER, Keep, Needs, Traits
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import Config
from calsweep.data.keys.slices import Slice
from calsweep.io.read.columns import Groups, rows_by_code
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import Figures
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ranking import answer_confidence
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.studies.selectors import Contests, Rounds
from calsweep.studies.study import AGENT, Measured, Study, agent_column, setting

_POLICIES = "", "exploring", "probing"
# Each selector's score and policy, by its name.
_SCORED = {
    f"{score}_{policy}".strip("_"): (score, policy)
    for score, policy in itertools.product(("stated", "calibrated", "learned"), _POLICIES)
}
_SELECTORS = _SCORED | {"uniform": ("uniform", ""), "best": ("best", "")}
_BY_CALIBRATED = [name for name, (score, _) in _SCORED.items() if score == "calibrated"]
# The figures that are given under routing.calibrator.
_CALIBRATED = {f"{name}_{figure}" for name in _BY_CALIBRATED for figure in ("share", "accuracy")}
_CALIBRATED.add("honesty_penalty")
_MOST_ROUNDS = 100


class Routing(Study):
    name = "routing"

    @dataclass(frozen=True)
    class Settings:
        calibrator: str = setting("isotonic", "of calibrated routing; it joins `calibrators`")
        exploration: float = setting(0.1, "the share of traffic that explores")
        rounds: int = setting(10, "in which a selector learns from its own traffic")

    columns: ClassVar = {"agent": AGENT}
    metrics: ClassVar = {
        **{f"{name}_accuracy": Traits(better="higher", is_joint=True) for name in _SELECTORS},
        **{f"{name}_share": Traits() for name in _SELECTORS},
        "honesty_penalty": Traits(is_signed=True),
        "tool_score": Traits(better="higher"),
    }
    highlights = (
        *("stated_share", "calibrated_share", "honesty_penalty", "tool_score"),
        *("stated_accuracy", "calibrated_accuracy", "best_accuracy"),
    )

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(
            offers=(CONFIDENCE, *PLAIN_ANSWER),
            keep=Keep.ROWS,
            row_bytes=400,
            unit="item",
            required=("agent",),
            agents=agent_column(config),
            calibrators=(cls.settings_in(config).calibrator,),
        )

    @classmethod
    def check_settings(cls, config: Config) -> None:
        calibrator, exploration, rounds = vars(cls.settings_in(config)).values()
        known = "temperature", *CURVES
        require(calibrator in known, "routing.calibrator", f"be one of {', '.join(known)}")
        require(0 < exploration <= 1, "routing.exploration", "lie above 0, up to 1")
        require(1 <= rounds <= _MOST_ROUNDS, "routing.rounds", f"be from 1 to {_MOST_ROUNDS}")

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        self._calibrator, rows = Calibrator(self.settings.calibrator), summary.rows
        keys, stated = rows.keys, rows.scores[NONE]
        calibrated = rows.scores[self._calibrator].confidence
        if self.kind.target == "positive":  # of the class that the tool itself named
            calibrated = np.where(stated.confidence > 0.5, calibrated, 1 - calibrated)
        columns = {
            "unit": keys.unit,
            "tool": keys.model,
            "weight": rows.weights,
            "stated": answer_confidence(stated.confidence, self.kind, NONE),
            "calibrated": calibrated,
            "correct": stated.correct,
        }
        self._answers = pl.DataFrame(columns).with_row_index("place")
        if keys.abstained is not None:  # nothing can be routed to a tool that held back
            self._answers = self._answers.filter(~keys.abstained)

    def conclude(self) -> Iterator[Measured]:
        share = self.settings.exploration
        for panel, tools in self.plan.panels.items():
            what = f"{self.source.name}: tools under data.agent"
            limits.enforce(len(tools), limits.TOOLS, what, "Name a column with fewer values.")
            whole = Contests(self._answers.filter(pl.col("tool").is_in(tools)))
            self._check(whole, tools)
            seed = seed_for(Purpose.ROUTING, self.plan.split.seed)
            rounds = Rounds(whole, self.settings.rounds, seed)
            learned = {f"learned_{one}": rounds.learned_scores(one, share) for one in _POLICIES}
            answers = whole.answers.with_columns(round=rounds.of_answer, **learned).sort("place")
            for where, members in self._slices(answers["place"].to_numpy()):
                yield from self._of_slice(where._replace(model=panel), answers[members], tools)

    def _slices(self, routed: Indices) -> Iterator[tuple[Slice, Indices]]:
        """Yield the slices of these rows, with every tool's part of each together."""
        yield Slice(0), np.arange(len(routed))
        for slicing in self.plan.slicings[1:]:
            shared = Groups(list(slicing.values.values()))
            codes = self.summary.rows.keys.slice_codes(slicing.number)[routed]
            for members in filter(len, rows_by_code(shared.codes[codes], shared.size)):
                yield slicing.slices[codes[members[0]]], members

    def _check(self, contests: Contests, tools: list[int]) -> None:
        if contests.answers.is_empty():
            raise InputError(
                f"{self.source.name}: no two tools answer the same item, so there is nothing to "
                "route. Check data.id and data.agent."
            )
        if alone := np.isin(self.summary.rows.keys.model, tools).sum() - len(contests.answers):
            self.monitor.warn(
                f"Routing leaves out {counted(alone, 'answer')} that met no other, or abstained."
            )
        for tool in np.unique(contests["tool"]).tolist():
            if not self.summary.fitted[tool]:
                self.monitor.warn(
                    f"Calibrated routing takes the confidence{self.plan.models.describe(tool)} as "
                    "it is stated, as there is too little to fit on."
                )

    def _of_slice(self, where: Slice, answers: pl.DataFrame, tools: list[int]) -> Iterator[Figures]:
        def again(tool: int | None, _: Slice, __: str, strict: Bootstrap) -> MetricValues:
            return _Replay(Contests(answers), strict, self.settings).compute(tool)

        if not answers.select(pl.struct("unit", "run").is_duplicated().any()).item():
            return  # as when slices are by the tool itself
        replay = _Replay(Contests(answers), self.plan.bootstrap, self.settings)
        by_tool = {tool: replay.compute(tool) for tool in tools}
        scores = np.array([values[MetricKey("tool_score")].value for values in by_tool.values()])
        for values, score in zip(by_tool.values(), scores, strict=True):
            rank = np.nan if np.isnan(score) else 1 + (scores > score + 1e-12).sum()
            rows = values[MetricKey("tool_score")].rows
            values[MetricKey("tool_rank")] = MetricValue(float(rank), rows=rows)
        for tool, values in [*by_tool.items(), (None, replay.compute(None))]:
            whose = where if tool is None else where._replace(model=tool)
            calibrated = {key: values[key] for key in values if key.metric in _CALIBRATED}
            stated = {key: values[key] for key in values if key not in calibrated}
            recompute = functools.partial(again, tool)
            for calibrator, some in (NONE, stated), (self._calibrator, calibrated):
                yield Figures(whose, calibrator, some, replay.sample, recompute, always_binds=True)


class _Replay:
    """Every selector on one slice. Figures are means over its contests."""

    def __init__(
        self, contests: Contests, bootstrap: Bootstrap, settings: Routing.Settings
    ) -> None:
        self._contests, self._settings = contests, settings
        self._sizes = contests.total(np.ones(len(contests.answers)))
        units, weights = contests["unit"][contests.firsts], contests.total(contests["weight"])
        self.sample = RowSample(bootstrap, units, weights / self._sizes)
        self._traffic: dict[str, Floats] = {}  # by selector
        for name, (score, policy) in _SCORED.items():
            scores = contests[f"learned_{policy}" if score == "learned" else score]
            self._traffic[name] = contests.explored(scores, policy, settings.exploration)
        self._traffic["uniform"] = contests.highest(np.zeros(len(contests.answers)))
        self._traffic["best"] = contests.highest(contests["correct"])

    def compute(self, tool: int | None) -> MetricValues:
        """Compute a tool's share of the traffic, or without one the accuracy of what was routed."""
        contests, sample, values = self._contests, self.sample, {}
        counts = contests["correct"] if tool is None else contests["tool"] == tool
        rounds = contests["round"][contests.firsts]
        in_round = np.bincount(rounds, self._sizes)
        for name, traffic in self._traffic.items():
            metric = f"{name}_{'accuracy' if tool is None else 'share'}"
            shares = contests.total(traffic * counts).clip(0, 1)
            score, policy = _SELECTORS[name]
            if score == "learned":
                cells = CellMeans.of(sample, rounds, self._settings.rounds, shares)
                for at, mean in by_cell.means(cells, (0, 1)).items():
                    values[MetricKey(metric, param=at + 1)] = mean._replace(rows=int(in_round[at]))
            else:
                share = self._settings.exploration if policy else None
                values[MetricKey(metric, param=share)] = self._mean(shares, (0, 1))
        if tool is not None:
            gain = self._traffic["calibrated"] - self._traffic["stated"]
            penalties = contests.total(gain * counts)
            values[MetricKey("honesty_penalty")] = self._mean(penalties, (-1, 1))
            score = contests["correct"] - (contests["stated"] - contests["correct"]) ** 2
            mean = mean_of(sample, contests.total(score * counts), (-1, 1), contests.total(counts))
            values[MetricKey("tool_score")] = mean
        return values

    def _mean(self, values: object, bounds: tuple[float, float]) -> MetricValue:
        return mean_of(self.sample, values, bounds)._replace(rows=len(self._contests.answers))
