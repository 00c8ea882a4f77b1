"""calsweep from Python."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from calsweep.config.compose import Variant
from calsweep.config.documents import GivenConfig, StrPath, read_given
from calsweep.config.groups import OwnConfigs
from calsweep.config.ways import WAY
from calsweep.core import forks
from calsweep.core.errors import InputError
from calsweep.core.messages import warn
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.engine import in_memory
from calsweep.engine.serving.stored_fit import pick_fit
from calsweep.io import storage
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.memory import MemorySource
from calsweep.io.results.folder import Folder
from calsweep.io.results.frames import Results, as_results, joined
from calsweep.report.leaderboard import rank_models
from calsweep.stream.accumulator import Accumulator
from calsweep.stream.writer import Writer
from calsweep.sweep.jobs.attempt import Outcome, Watcher, warnings_of
from calsweep.sweep.run import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch.nn import Module

__all__ = [
    "Accumulator",
    "Results",
    "Writer",
    "calibrator",
    "evaluate",
    "leaderboard",
    "load",
    "plot",
    "run",
    "table",
]


def run(
    paths: StrPath | Iterable[StrPath] = (),
    out: StrPath | None = None,
    overrides: Sequence[str] = (),
    *,
    config: GivenConfig = None,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    multirun: bool = False,
) -> Results:
    """Do what `calsweep run` does, and return all that the results folder then holds.

    Args:
        paths: Files, folders of shards, or globs, local or as s3:// or gs:// URIs.
        out: The results folder; by default a new dated one under `outputs/`.
        overrides: Settings as `key=value`.
        config: Settings as a YAML file, a dict or a `DictConfig`; or several, in order.
        config_dir: A folder of your own groups, presets and experiments.
        config_name: The primary config in that folder, if it is not `config.yaml`.
        multirun: Make a job of each combination of comma-separated values, as `-m` does.

    Raises:
        InputError: For bad input or config. If one job of several fails, the others are
            finished and written before its error is raised.
    """
    forks.make_safe()
    typed = [paths] if isinstance(paths, str | os.PathLike) else paths
    own = OwnConfigs(read_given(config), [config_dir] if config_dir else [], config_name)
    sources = [os.fspath(path) for path in typed]
    sweep = Sweep(sources, out, in_memory.listed(overrides), own, multirun)
    outcomes: list[Outcome] = []
    sweep.run(Watcher(lambda outcome: outcomes.append(outcome._replace(shown={}))))
    warn(warnings_of(outcomes, named=True))
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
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
    class_dim: int | None = -1,
    config: GivenConfig = None,
) -> Results:
    """Run one job on predictions in memory, and write nothing.

    Args:
        logits: A torch tensor or numpy array: [rows, classes], [batch, seq, vocab] or more
            dimensions, or [rows] for a binary logit. Or a frame with a column for each class.
            Under `data.members=true`, an axis of members comes just before the classes.
        labels: Each prediction's label, in the shape of the logits without their classes.
        overrides: Settings as `key=value`.
        probs: In the place of `logits`, probabilities.
        confidence: In the place of `logits`, each row's confidence.
        correct: With `confidence`, whether each row is right.
        data: A dict, or a polars or Arrow table, that is read as a file would be. Beside arrays, it
            supplies the other columns, such as weights and slices. Each has a value for every
            prediction, for every sequence or image, or a single one.
        class_dim: Where the classes are, such as 1 in [N, C, H, W]. None means binary scores.
        config: Settings as for `run`, which the overrides go over.
    Raises:
        InputError: For bad input or config.
    """
    forks.make_safe()
    with devices.torch_as_it_starts():
        arguments = Arguments(logits, probs, confidence, labels, correct, data, class_dim).joined()
        given = in_memory.listed(overrides), read_given(config)
        compose = functools.partial(in_memory.variants_for, *given, arguments.role)
        variants = compose(arguments.has_sequences(), lambda: arguments.names)
        if variants[0].config.data.members is True:  # whose axis is no sequence
            variants = compose(arguments.has_sequences(has_members=True), lambda: arguments.names)
    every = [_evaluated(arguments, variant) for variant in variants]
    results = every[0] if len(every) == 1 else joined(every)
    warn(list(dict.fromkeys(text for texts in results.jobs["warnings"] for text in texts)))
    return results


def _evaluated(arguments: Arguments, variant: Variant) -> Results:
    def source_for(config: Config) -> MemorySource:
        with devices.torch_as_it_starts():
            chunk = arguments.chunk(config).flattened()
        if not chunk.rows:
            raise InputError("There are no rows. Pass logits= and labels=, or data=.")
        return MemorySource(chunk, [chunk])

    config = variant.config
    source, theirs = source_for(config), config.baseline_way and source_for(config.baseline_way)
    with devices.explaining_lack_of_memory():
        tables = in_memory.run_on(source, config, of_baseline_way=theirs)
    assert tables
    return in_memory.results_of(tables, source, config, variant.swept.get(WAY))


def calibrator(
    results: Results | StrPath | Sequence[StrPath], name: str, /, **where: Any
) -> "Module":
    """A fitted calibrator as a torch module: predictions in, probabilities out.

    That of `sigma` takes standard deviations, and gives them calibrated.

    Args:
        results: Results, or their folder.
        name: Such as "temperature" or "isotonic".
        **where: If there are several fits: the value of a key column, or of `source` or `job`.

    Raises:
        InputError: Unless that leaves exactly one fit.
    """
    from calsweep.engine.serving.module import CalibratorModule
    from calsweep.engine.serving.sigma import SigmaModule

    fit = pick_fit(_loaded(results), name, where)
    return SigmaModule(fit) if name == "sigma" else CalibratorModule(fit)


def load(out: StrPath | Iterable[StrPath]) -> Results:
    """Read a results folder, also while a sweep is writing to it, or several as one.

    A key column that only some folders have is null in the others. If folders have the same job, as
    after runs of one source under other settings, the key column `folder` tells them apart.
    """
    forks.make_safe()
    places = map(storage.locate, [out] if isinstance(out, str | os.PathLike) else out)
    loaded = []
    for location in {place.resolved: place for place in places}.values():
        folder = Folder(location)
        path = str(location) if location.is_remote else Path(location.path)
        loaded.append(as_results(folder.read(), path))
        warn(folder.stray_warnings())
    if not loaded:
        raise InputError("There is no folder to load. Name one or more.")
    return joined(loaded) if loaded[1:] else loaded[0]


def leaderboard(results: Results | StrPath | Sequence[StrPath]) -> pl.DataFrame:
    """The models of some results, or of their folder. Those that pass the gate have a rank."""
    return rank_models(_loaded(results))


def plot(
    results: Results | StrPath | Sequence[StrPath],
    picture: str,
    /,
    ax: "Axes | None" = None,
    *,
    metric: str | None = None,
    against: str | None = None,
    over: str | Sequence[str] | None = None,
    **where: Any,
) -> "Axes":
    """Draw one of the report's plots, and return its axis.

    Args:
        results: Results, or their folder.
        picture: Its name, such as "reliability", "intervals", "sweep" or "slices".
        ax: Where to draw; by default in a new figure.
        metric: The metric, for a plot that can show any.
        against: For "sweep", a key or a column of slices that holds numbers or dates. For
            "differences", "model", "calibrator" or "slice".
        over: Key columns to average over, such as "seed". The mean is then drawn, with the sample
            standard deviation on either side.
        **where: Only the rows with this value, or one of this list, in a column of `metrics` or
            `jobs`, or in one that is sliced by.

    Raises:
        InputError: If the results have nothing for that plot.
    """
    from calsweep.report import plot as pictures
    from calsweep.report.picture import Choice

    return pictures.plot(_loaded(results), picture, ax, Choice(metric, against), over, where)


def table(
    results: Results | StrPath | Sequence[StrPath],
    /,
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    over: str | Sequence[str] | None = None,
    digits: int = 3,
    **where: Any,
) -> pl.DataFrame:
    """A table for a paper, whose cells are text such as "0.042 ± 0.003".

    It shows the overall, uncalibrated results, unless an argument names `slice` or `calibrator`.

    Args:
        results: Results, or their folder.
        rows: The columns of the results whose values become rows, such as "step".
        columns: Those whose values become columns, such as "shift" or "calibrator".
        metric: One metric, or several for a column each. By default `ece`, or for forecasts
            `quantile_error`.
        over: The columns to average over, such as "seed". A cell then has the mean and the sample
            standard deviation. Without this, it has one value and its interval.
        digits: How many decimals to print.
        **where: Only the rows with this value, or one of this list, in a column of the results.

    Raises:
        InputError: If a cell would mix values that differ in anything but `over`.
    """
    from calsweep.report.table import default_metric, tabulate

    loaded = _loaded(results)
    chosen = where | {"metric": default_metric(loaded.metrics) if metric is None else metric}
    return tabulate(loaded.metrics, loaded.jobs, rows, columns, over, digits, chosen)


def _loaded(results: Results | StrPath | Sequence[StrPath]) -> Results:
    forks.make_safe()
    return results if isinstance(results, Results) else load(results)
