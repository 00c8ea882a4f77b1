"""A job on rows in memory: its config, and its results."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa

from calsweep.config.compose import compose
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.inputs import Inputs, Reuse, open_inputs
from calsweep.data.keys import Role
from calsweep.data.keys.find_id import with_found_id
from calsweep.data.kinds.multilabel import by_class
from calsweep.data.passes import Passes
from calsweep.engine.compare.find import Sources
from calsweep.engine.partial import Partial
from calsweep.engine.pipeline import run_job
from calsweep.engine.planner import make_plan
from calsweep.engine.summarise import summarise
from calsweep.io.read.chunks import SEQUENCE, Chunk
from calsweep.io.read.paths import Match
from calsweep.io.read.source import Source
from calsweep.io.results import schema
from calsweep.io.results.frames import Results, as_results
from calsweep.io.results.tables import Identity, JobTables, job_id, key_type
from calsweep.stats.plan import Plan


def listed(overrides: Sequence[str]) -> list[str]:
    settings = [overrides] if isinstance(overrides, str) else list(overrides or ())
    if isinstance(overrides, dict) or not all(isinstance(setting, str) for setting in settings):
        raise InputError("overrides must be a list of strings, such as ['binning.bins=[10,15]'].")
    return settings


def config_for(
    overrides: Sequence[str],
    role: str | None,
    has_sequences: bool,
    columns: Callable[[], Collection[str]] = tuple,
) -> Config:
    """Compose the config. `role` names the argument that has the predictions, such as `logits`."""
    unit = {"data.id": SEQUENCE} if has_sequences else {}
    ((config, _),) = compose(
        [*overrides, f"data.{role}={role}"] if role else overrides,
        carried=lambda _, chosen: {} if "data.id" in chosen else unit,
        columns=lambda _: columns(),
    )
    if config.cluster.launcher != "none":
        raise InputError("This runs in your process. Leave `cluster` out, or use calsweep.run.")
    is_typed = any(setting.lstrip("+").startswith(f"data.{role}=") for setting in overrides)
    config.origins = config.origins._replace(role_is_argument=bool(role) and not is_typed)
    return config


def run_on(source: Source, config: Config, earlier: Partial | None = None) -> JobTables | None:
    """Run the job, as `run_job` does."""
    baseline = Sources([]).baseline_of(Match(source.name, {}), config)
    reuse = Reuse(source.ranks)
    inputs = open_inputs(source, {}, baseline, config, reuse)
    return run_job(inputs, with_found_id(config, inputs.evaluated), Monitor(), reuse, earlier)


def results_of(tables: JobTables, source: Source, config: Config) -> Results:
    names = dict(zip(schema.key_names(config.data.by), config.data.by, strict=True))
    keys = pa.schema((name, key_type(source.type_of(column))) for name, column in names.items())
    identity = Identity(job_id(source.name, {}), source.name, keys, names, {})
    return as_results(tables.build(identity), None)


def plan_part(source: Source, config: Config, earlier: Partial | None = None) -> Plan:
    """Plan the job on some rows of a loop, which follow those summarised `earlier`."""
    source.earlier_rows = earlier.rows_by_model() if earlier else {}
    return make_plan(Inputs(by_class(source, config), None), config, Monitor())


@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def summarise_part(
    source: Source, config: Config, layout: Chunk, earlier: Partial | None
) -> Partial:
    """Plan and summarise some rows of a loop that fits nothing, to be added to `earlier`."""
    plan = plan_part(source, config, earlier)
    if plan.has_attempts:
        raise InputError(
            "This state has only sums, which cannot take rows that abstained or went "
            "unanswered. Give all batches to a new Accumulator."
        )
    census = plan.evaluated.census
    counts = np.append(census.rows, census.zeros[Role.EVALUATED].sum())
    census.zeros[Role.EVALUATED] += earlier.counts[-1] if earlier else 0
    summary = summarise(plan, Passes(plan, plan.evaluated, Monitor()), None, {})
    return Partial.of(plan, counts, summary, layout)
