"""A study: whether the outcomes of late rows tend to lie above their forecasts."""

from dataclasses import dataclass
from typing import ClassVar

from calsweep.core.needs import Keep, Needs, Offer, Traits
from calsweep.stats.metrics.estimate import MetricKey
from calsweep.stats.metrics.ratios import mean_of
from calsweep.studies import STUDIES
from calsweep.studies.study import Column, Study, setting


class Lateness(Study):
    name = "lateness"

    @dataclass(frozen=True)
    class Settings:
        after: float = setting(12.0, "the hour after which a row is late")

    columns: ClassVar = {"hour": Column("hour", "when the forecast was made", "number")}
    metrics: ClassVar = {"late_pit": Traits()}

    @classmethod
    def needs(cls, config):
        offers = (Offer("a forecast's distribution"),)
        return Needs(offers=offers, keep=Keep.ROWS, required=("hour",), reads=("hour",))

    def compute(self, part, calibrator):
        hours = self.numbers(part.rows, "data.hour", self.plan.column("hour"))
        pit = part.scored(calibrator).column("pit")
        late = mean_of(part.row_sample, pit, among=hours > self.settings.after)
        return {MetricKey("late_pit"): late}


STUDIES[Lateness.name] = Lateness
