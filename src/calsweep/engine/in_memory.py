"""A job on rows in memory: its config, and its results."""

from collections.abc import Callable, Collection, Mapping, Sequence

import pyarrow as pa

from calsweep.config.compose import NO_GRID, Variant, compose
from calsweep.config.documents import Document
from calsweep.config.groups import OwnConfigs
from calsweep.config.ways import WAY
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.keys.find_id import with_found_id
from calsweep.engine.compare.find import Sources
from calsweep.engine.inputs import Reuse, open_inputs, types_of_models
from calsweep.engine.partial import Partial
from calsweep.engine.pipeline import run_job
from calsweep.io.read.chunks import SEQUENCE
from calsweep.io.read.paths import Match
from calsweep.io.read.source import Source
from calsweep.io.results import schema
from calsweep.io.results.frames import Results, as_results
from calsweep.io.results.tables import Identity, JobTables, job_id, key_type


def listed(overrides: Sequence[str]) -> list[str]:
    settings = [overrides] if isinstance(overrides, str) else list(overrides or ())
    if isinstance(overrides, Mapping) or not all(isinstance(setting, str) for setting in settings):
        raise InputError(
            "overrides must be a list of strings, such as ['binning.bins=[10,15]']. Pass a dict or "
            "a DictConfig as config=."
        )
    return settings


def variants_for(
    overrides: Sequence[str],
    documents: Sequence[Document],
    role: str | None,
    has_sequences: bool,
    columns: Callable[[], Collection[str]] = tuple,
) -> list[Variant]:
    """Compose the config, or one for each of `ways`. `role` names the argument that has the
    predictions, such as `logits`."""
    unit = {"data.id": SEQUENCE} if has_sequences else {}
    variants = compose(
        overrides,
        own=OwnConfigs(documents),
        carried=lambda _, chosen: {} if "data.id" in chosen else unit,
        columns=lambda _: columns(),
        role=role,
    )
    if len(variants) > max(1, len(variants[0].config.ways)):
        raise InputError(NO_GRID)
    if variants[0].config.cluster.launcher != "none":
        raise InputError("This runs in your process. Leave `cluster` out, or use calsweep.run.")
    return variants


def config_for(
    overrides: Sequence[str], documents: Sequence[Document], role: str | None, has_sequences: bool
) -> Config:
    """Compose the config of a loop, which is one job."""
    config = variants_for(overrides, documents, role, has_sequences)[0].config
    if config.ways:
        raise InputError("`ways` makes several jobs. Use calsweep.evaluate or calsweep.run.")
    return config


@devices.torch_as_it_starts()
def run_on(
    source: Source,
    config: Config,
    earlier: tuple[Partial, ...] = (),
    of_baseline_way: Source | None = None,
) -> JobTables | None:
    """Run the job, as `run_job` does."""
    baseline = Sources([]).baseline_of(Match(source.name, {}), config)
    reuse = Reuse(source.ranks)
    inputs = open_inputs(source, {}, baseline, config, reuse, of_baseline_way)
    inputs = inputs._replace(earlier=earlier)
    return run_job(inputs, with_found_id(config, inputs.evaluated), Monitor(), reuse)


def results_of(
    tables: JobTables, source: Source, config: Config, way: str | None = None
) -> Results:
    kinds = types_of_models(source, Match(source.name, {}), config)
    by, swept = config.data.by, {} if way is None else {WAY: way}
    names = schema.key_names([*by, *swept])
    of_keys = [*(key_type(kinds[column]) for column in by), *(pa.string() for _ in swept)]
    keys = pa.schema(zip(names, of_keys, strict=True))
    constants = dict.fromkeys(names[len(by) :], way)
    columns = dict(zip(names, by, strict=False))
    identity = Identity(job_id(source.name, swept), source.name, keys, columns, constants)
    return as_results(tables.build(identity), None)
