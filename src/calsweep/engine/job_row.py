"""A job's row of the table `jobs`: how it was set up, and what became of each row."""

import datetime
import json
from typing import Any

from calsweep.calibrate.calibrators import Calibrators
from calsweep.config import record
from calsweep.core import machine
from calsweep.core.errors import counted, listing
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data.keys import Role
from calsweep.data.passes import Passes
from calsweep.io.results.tables import JobTables
from calsweep.stats.statistics.view import SummaryView


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def done_job(
    config: Config,
    summary: SummaryView,
    fits: Calibrators | None,
    passes: Passes,
    monitor: Monitor,
) -> dict[str, Any]:
    """Make the row of a finished job. `config` is recorded as it was given, before any match."""
    plan, kind = summary.plan, summary.plan.kind
    has_hosts = len({site.host for site in plan.sites}) > 1
    if config.origins.finds_id and plan.ids:
        _say_which_id(summary, monitor)
    decoder = {"decoder": ", ".join(sorted(passes.decoders))} if passes.decoders else {}
    formats = {name: version for one in plan.kinds for name, version in one.versions.items()}
    return {
        "status": "done",
        **_settings(config, kind.role, **decoder, **formats),
        **_counts(summary, fits, monitor),
        "warnings": monitor.warnings,
        "input_kind": kind.name,
        "target": kind.target,
        "classes": (passes.classes or kind.classes) if kind.has_classes else None,
        "device": ",".join(f"{site.host}/" * has_hosts + site.device for site in plan.sites),
        "threads": sum(site.threads for site in plan.sites),
        **{f"seconds_{stage}": seconds for stage, seconds in monitor.seconds.items()},
    }


def failed_job(config: Config, error: str) -> JobTables:
    tables = JobTables({})
    tables.jobs.add(status="failed", error=error, warnings=[], started=now(), **_settings(config))
    return tables


def _say_which_id(summary: SummaryView, monitor: Monitor) -> None:
    """Name the column that data.id=auto found. Repeats widen the intervals, which may surprise."""
    ids, sizes = summary.plan.ids, summary.summary.slicings[0].sizes
    examples = sizes.rows // summary.plan.source.rows_an_example
    said = f"data.id is taken to be {listing(ids)}"
    if (sizes.unit_sizes()[0] < examples).any():
        monitor.warn(
            f"{said}, as rows share its values. If they are independent, set data.id=null."
        )
    else:
        monitor.notes.append(f"{said}.")


def _settings(config: Config, role: str | None = None, **software: str) -> dict[str, Any]:
    return {
        "config": record.recorded_config(config, role),
        "versions": json.dumps(machine.versions() | software),
    }


def _counts(summary: SummaryView, fits: Calibrators | None, monitor: Monitor) -> dict[str, int]:
    plan, temperature = summary.plan, fits and fits.temperature
    source, census = plan.source, plan.evaluated.census
    dropped = census.rejected + summary.summary.dropped
    if temperature and plan.method == "column":
        dropped += temperature.dropped
    if temperature and plan.fitted and plan.method == "path":
        fit_source = plan.fitted.reader.source
        if in_fit_source := plan.fitted.census.rejected + temperature.dropped:
            monitor.warn(f"Dropped {counted(in_fit_source, 'invalid row')} of {fit_source.name}.")
    if dropped:
        monitor.warn(f"Dropped {counted(dropped, 'invalid row')} of {source.rows:,}.")
    used = census.rows[Role.EVALUATED] + census.rows[Role.FIT] + census.rejected
    return {
        "rows_read": source.rows,
        "rows_ignored": source.rows - used,
        "rows_dropped": dropped,
        "rows_fitted": temperature.rows[temperature.fitted, 0].sum() if temperature else 0,
        "rows_evaluated": census.rows[Role.EVALUATED] - summary.summary.dropped,
    }
