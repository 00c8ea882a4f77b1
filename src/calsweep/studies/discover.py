"""Badly calibrated slices that nobody named: found on half of the units, and judged on the rest."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from calsweep.calibrate.score import Scorer
from calsweep.core import limits
from calsweep.core.arrays import fetch, map_arrays
from calsweep.core.errors import InputError, counted, listing, require
from calsweep.core.lazy import cpu
from calsweep.core.needs import CONFIDENCE, Needs, Traits, Use
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import Config
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.keys.slices import Slice
from calsweep.gate.check import RESOLVING
from calsweep.gate.rules import Rule, Ruling
from calsweep.io.read.columns import decoded, rows_by_code
from calsweep.io.read.source import RawBatch
from calsweep.io.results.schema import DISCOVERED_GAP
from calsweep.stats.figures import Figures
from calsweep.stats.metrics.estimate import Draws, MetricKey, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.stats.summary.sums import on_host
from calsweep.studies.study import Fitting, Measured, Study, setting
from calsweep.studies.subgroups import FEWEST_ROWS, BeamSearch, Feature

DISCOVERED = "discovered"  # what its slices are by

_KEY = MetricKey(DISCOVERED_GAP)
_MOST_SLICES, _MOST_COLUMNS = 5, 100
_SAMPLE_ROWS, _SAMPLED_MODELS = 500_000, 8  # for each model, up to so many
_STEPS = 1 << 30


class Discover(Study):
    name = "discover"

    @dataclass(frozen=True)
    class Settings:
        columns: list[str] = setting(
            [], "those whose values and ranges are searched", distinct=True
        )

    metrics: ClassVar = {_KEY.metric: Traits(is_signed=True, of_calibration=True)}

    @classmethod
    def needs(cls, config: Config) -> Needs:
        uses: dict[str, Use] = dict.fromkeys(cls.settings_in(config).columns, "name")
        return Needs(offers=(CONFIDENCE,), whole_source=True, uses=uses)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        is_valid = 0 < len(cls.settings_in(config).columns) <= _MOST_COLUMNS
        require(is_valid, "discover.columns", f"name 1 to {_MOST_COLUMNS} columns")

    @classmethod
    def check(cls, plan: Plan) -> None:
        for name in plan.studies[Discover.name].columns:
            plan.source.require_plain(name, "discover.columns")
            if name == plan.kind.truth_column:
                raise InputError(
                    f"{plan.source.name}: discover.columns has {name!r}, which holds the truth. "
                    "Rows that are picked by it have a gap under any model. Leave it out."
                )

    @classmethod
    def learn(cls, fitting: Fitting) -> Rows | None:
        """Sample the evaluated rows; None on ranks other than 0. The columns have their own pass,
        so that no cached batch holds them."""
        plan, passes, _, fits, _ = fitting
        (reader, census), names = plan.evaluated, plan.studies[Discover.name].columns
        share = _SAMPLE_ROWS * min(plan.models.size, _SAMPLED_MODELS) / census.rows[Role.EVALUATED]
        scorer, seed = Scorer(plan, fits), seed_for(Purpose.SAMPLE, plan.split.seed)

        def drawn(rows: np.ndarray) -> np.ndarray:
            return np.asarray(cpu.hash_into(rows, seed, _STEPS) < share * _STEPS)

        def scores(batch: Batch) -> list[Rows]:
            scored, keys = fetch(scorer.score(batch)), batch.keys
            valid = batch.valid_rows(scored.invalid)
            rows = Rows(keys, map_arrays(on_host, scored.scores), valid, {}, np.arange(len(keys)))
            return [rows[np.flatnonzero(valid & drawn(keys.row))]]

        def columns(batch: RawBatch) -> list[tuple[np.ndarray, pa.Table]]:
            rows = np.flatnonzero(drawn(np.arange(batch.start, batch.start + batch.rows)))
            plain = [decoded(batch.keys[name].take(rows)) for name in names]
            return [(rows + batch.start, pa.table(plain, names))]

        parts = passes.fold([Role.EVALUATED], scores, "a sample", again=True, everywhere=False)
        partitions = [partition.read(names, False) for partition in reader.partitions]
        read = reader.fold_keys("the columns to search", partitions, columns)
        if plan.source.ranks.rank:
            return None
        numbers, tables = zip(*sorted(read, key=lambda part: part[0][:1].tolist()), strict=True)
        rows = Rows.joined(parts)
        table = pa.concat_tables(tables).take(np.concatenate(numbers).searchsorted(rows.keys.row))
        return dataclasses.replace(rows, columns={n: table[n].combine_chunks() for n in names})

    @classmethod
    def alarms(cls, plan: Plan) -> list[Rule]:
        """Hold a slice's gap to any ceiling on ECE, as its ECE is at least its absolute gap."""
        rules = plan.gate.rules
        bounds = [r.bound for r in rules if r.is_ece_ceiling or r.metric == _KEY.metric]
        return [Rule(_KEY.metric, "max", max(min(bounds), 1e-12))] if bounds else []

    def conclude(self) -> Iterator[Measured]:
        sample: Rows = self.learned
        for model, members in enumerate(rows_by_code(sample.keys.model, self.plan.models.size)):
            calibrators = self.summary.calibrators_of(model)
            whose = self.plan.models.describe(model)
            if not (len(members) and calibrators):
                continue
            chosen = (one for one in calibrators if one.name == self.plan.gate.calibrator)
            searched = next(chosen, calibrators[0])
            found, confirmed = dict(self._slices(sample[members], searched)), []
            for name, rows in found.items():
                where = Slice(model, DISCOVERED, name)
                units = RowSample(self.plan.bootstrap, rows.keys.unit, rows.keys.weight)
                for calibrator in calibrators:
                    gap = self._gap(rows, calibrator, len(found))
                    yield Figures(where, calibrator, {_KEY: gap}, units)
                    _, low, high, _ = gap.estimate(self.plan.bootstrap.level)
                    if calibrator == searched and (low > 0 or high < 0):
                        confirmed.append(f"{name} ({gap.value:+.3f}, {counted(len(rows), 'row')})")
            if confirmed:
                self.monitor.warn(f"Slices{whose} with a confirmed gap: {'; '.join(confirmed)}.")
            elif not found:
                self.monitor.warn(
                    f"No slice{whose} could be searched: each needs {FEWEST_ROWS} rows in one half "
                    "of the units, and some in the other."
                )
                for rule in self.alarms(self.plan):
                    yield Ruling(Slice(model), rule, "inconclusive")

    def _slices(self, rows: Rows, calibrator: Calibrator) -> Iterator[tuple[str, Rows]]:
        """Yield each slice's name, and its rows among the units that the search did not see."""
        halves = cpu.hash_into(rows.keys.unit, seed_for(Purpose.HALVES, self.plan.split.seed), 2)
        seen, unseen = rows_by_code(halves, 2)
        if len(seen) < FEWEST_ROWS:
            return
        features = [
            Feature(name, rows.column(name), self.source.frequency_of(name), seen)
            for name in rows.columns
        ]
        if idle := [feature.name for feature in features if not len(feature.low)]:
            self.monitor.warn(
                f"Not searched, as no value is in {FEWEST_ROWS} rows of a half: {listing(idle)}."
            )
        searched = rows[seen]
        residuals = searched.scores[calibrator.scored_as].residual
        search = BeamSearch(features, residuals, searched.keys.weight)
        for _, conditions in search.subgroups(_MOST_SLICES):
            members = unseen
            for place, option in conditions:
                members = members[features[place].holds(option, members)]
            if len(members):
                name = ", ".join(features[p].words(option) for p, option in conditions)
                yield name, rows[members]

    def _gap(self, rows: Rows, calibrator: Calibrator, count: int) -> MetricValue:
        """Measure the gap, with Bonferroni's correction for `count` slices, and at least two as a
        safety margin. It is built into constant draws, so that a gate does not resample it."""
        usual = self.plan.bootstrap
        tail = usual.tail / max(2, count)
        resamples = min(max(usual.resamples, math.ceil(RESOLVING / tail)), limits.RESAMPLES)
        strict = usual.stricter(1 - 2 * tail, resamples) if usual.resamples else usual
        sample = RowSample(strict, rows.keys.unit, rows.keys.weight)
        gap = mean_of(sample, rows.scores[calibrator.scored_as].residual, (-1, 1))
        if gap.draws is None:
            return gap
        _, low, high, _ = gap.estimate(strict.level)
        return gap._replace(draws=Draws(gap.draws.plain, *np.full((resamples, 2), (low, high)).T))
