"""calsweep from Python."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from calsweep import storage
from calsweep.compare.find import Sources
from calsweep.config.compose import compose
from calsweep.errors import InputError, ResultWarning
from calsweep.gate.leaderboard import rank_models
from calsweep.inputs import Reuse, open_inputs
from calsweep.jobs.attempt import Outcome, Watcher
from calsweep.jobs.key_columns import key_type
from calsweep.jobs.plan import job_id
from calsweep.monitor import Monitor
from calsweep.pipeline import run_job
from calsweep.read.memory import MemorySource
from calsweep.read.paths import Match
from calsweep.results import schema
from calsweep.results.folder import Folder
from calsweep.results.frames import Results, as_results
from calsweep.results.tables import Identity
from calsweep.sweep import StrPath, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Results", "evaluate", "leaderboard", "load", "plot", "run"]


def run(
    paths: StrPath | Iterable[StrPath] = (),
    out: StrPath | None = None,
    overrides: Sequence[str] = (),
    *,
    config: StrPath | None = None,
    multirun: bool = False,
) -> Results:
    """Do what `calsweep run` does, and return all that the results folder then holds.

    Args:
        paths: Files, folders of shards, or globs, local or as s3:// or gs:// URIs.
        out: The results folder; by default a new dated one under `outputs/`.
        overrides: Settings as `key=value`.
        config: A YAML file to lay over the defaults.
        multirun: Make a job of each combination of comma-separated values, as `-m` does.

    Raises:
        InputError: For bad input or config. If one job of several fails, the others are
            finished and written before its error is raised.
    """
    typed = [paths] if isinstance(paths, str | os.PathLike) else paths
    sweep = Sweep([os.fspath(path) for path in typed], out, _listed(overrides), config, multirun)
    errors: list[Exception] = []
    notes: list[str] = []

    def ended(outcome: Outcome) -> None:
        errors.extend([outcome.error] if outcome.error else [])
        notes.extend(f"{outcome.job.title}: {warning}" for warning in outcome.warnings)

    sweep.run(Watcher(ended))
    _warn(notes)
    if errors:
        raise errors[0]
    return load(sweep.folder.location.typed)


def evaluate(
    logits: Any = None,
    labels: Any = None,
    overrides: Sequence[str] = (),
    *,
    probs: Any = None,
    confidence: Any = None,
    correct: Any = None,
    data: Any = None,
) -> Results:
    """Run one job on predictions in memory, and write nothing.

    Args:
        logits: A torch tensor or numpy array, [rows, classes], or [rows] for a binary logit.
        labels: Each row's label.
        overrides: Settings as `key=value`.
        probs: In the place of `logits`, probabilities.
        confidence: In the place of `logits`, each row's confidence.
        correct: With `confidence`, whether each row is right.
        data: A polars or Arrow table that is read as a file would be. Beside arrays, it supplies
            the other columns, such as weights and slices.

    Raises:
        InputError: For bad input or config.
    """
    predictions = {"logits": logits, "probs": probs, "confidence": confidence}
    roles = [role for role, values in predictions.items() if values is not None]
    if len(roles) > 1:
        raise InputError(f"Pass only one of {' and '.join(f'{role}=' for role in roles)}.")
    ((config, _),) = compose([*_listed(overrides), *(f"data.{role}={role}" for role in roles)])
    if config.cluster.launcher != "none":
        raise InputError("evaluate runs in this process. Leave `cluster` out, or use calsweep.run.")
    arrays = {**predictions, config.data.label: labels, config.data.correct: correct}
    source = MemorySource(
        data, {name: values for name, values in arrays.items() if values is not None}
    )

    monitor, by = Monitor(), config.data.by
    baseline = Sources([]).baseline_of(Match(source.name, {}), config)
    reuse = Reuse()
    tables = run_job(open_inputs(source, {}, baseline, config, reuse), config, monitor, reuse)
    assert tables
    names = dict(zip(schema.key_names(by), by, strict=True))
    keys = pa.schema((name, key_type(source.type_of(column))) for name, column in names.items())
    _warn(monitor.warnings)
    return as_results(
        tables.build(Identity(job_id(source.name, {}), source.name, keys, names, {})), None
    )


def load(out: StrPath) -> Results:
    """Read a results folder, also while a sweep is writing to it."""
    location = storage.locate(out)
    path = str(location) if location.is_remote else Path(location.path)
    return as_results(Folder(location).read(), path)


def leaderboard(results: Results | StrPath) -> pl.DataFrame:
    """The models of some results, or of their folder. Those that pass the gate have a rank."""
    return rank_models(results if isinstance(results, Results) else load(results))


def plot(
    results: Results | StrPath,
    picture: str,
    /,
    ax: "Axes | None" = None,
    *,
    metric: str | None = None,
    against: str | None = None,
    **where: Any,
) -> "Axes":
    """Draw one of the report's pictures, and return its axis.

    Args:
        results: Results, or their folder.
        picture: Its name, such as "reliability", "intervals", "sweep" or "slices".
        ax: Where to draw; by default in a new figure.
        metric: For a picture that can show any.
        against: The swept key of "sweep"; for "differences", "model" or "calibrator".
        **where: Only the rows with this value, or one of this list, in a column of the results.

    Raises:
        InputError: If the results have nothing for that picture.
    """
    from calsweep.report import plot as pictures
    from calsweep.report.picture import Choice

    loaded = results if isinstance(results, Results) else load(results)
    return pictures.plot(loaded, picture, ax, Choice(metric, against), where)


def _listed(overrides: Sequence[str]) -> list[str]:
    listed = [overrides] if isinstance(overrides, str) else list(overrides or ())
    if isinstance(overrides, dict) or not all(isinstance(override, str) for override in listed):
        raise InputError("overrides must be a list of strings, such as ['binning.bins=[10,15]'].")
    return listed


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, ResultWarning, stacklevel=3)
