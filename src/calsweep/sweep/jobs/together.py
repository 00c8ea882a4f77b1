"""What a run's gated jobs must know of each other: their data.id, and what each model lacks."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence

from calsweep.core.errors import InputError
from calsweep.core.settings import Config
from calsweep.data.keys.find_id import common_id
from calsweep.data.keys.units import have_unlike_ids
from calsweep.engine.absences import absent_from, holdings, may_lack
from calsweep.engine.inputs import Reuse, as_evaluated
from calsweep.io.read.files import FileSource
from calsweep.io.read.paths import Match
from calsweep.io.read.source import Source
from calsweep.sweep.jobs.plan import Job


def judged_together(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, each with what it lacks of the other sources at its point of the multirun."""
    by_point = collections.defaultdict(list)
    for job in jobs:
        by_point[repr(job.swept)].append(job)
    changed = {job.id: job for peers in by_point.values() for job in _together(peers)}
    return [changed.get(job.id, job) for job in jobs]


def _together(jobs: list[Job]) -> list[Job]:
    config = jobs[0].config
    if len(jobs) < 2 or not config.is_gated() or config.data.due != "all":
        return []
    matches = [Match(job.path, job.captures) for job in jobs]
    sources = _readable(matches + [job.baseline for job in jobs if job.baseline], config)
    if config.origins.finds_id:
        with contextlib.suppress(InputError, OSError):  # then each job looks for its own
            data = dataclasses.replace(config.data, id=common_id(config, list(sources.values())))
            config = dataclasses.replace(config, data=data)
    if not may_lack(config):
        return []
    held, as_text = {}, have_unlike_ids(list(sources.values()), config.data.id)
    for path, source in sources.items():
        with contextlib.suppress(InputError, OSError):  # its job will report that
            held[path] = holdings(source, config, is_alone=False, as_text=as_text)
    found = absent_from(list(held.values()), bool(config.data.id)) if held else []
    absences = dict(zip(held, found, strict=True))

    return [job._replace(config=config, absences=absences.get(job.path)) for job in jobs]


def _readable(matches: Sequence[Match], config: Config) -> dict[str, Source]:
    # They are all open at once, so none may keep its rows.
    lean, reuse = dataclasses.replace(config, memory_gb=0), Reuse()
    sources: dict[str, Source] = {}
    for match in matches:
        if match.path not in sources:
            with contextlib.suppress(InputError, OSError):
                source = FileSource(match.path, lean)
                sources[match.path] = as_evaluated(source, match, config, reuse)[0]
    return sources
