"""Run jobs into a results folder, here or on a cluster. One that fails does not stop the rest."""

import contextlib
import datetime
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from calsweep.config import keys
from calsweep.config.compose import Variant, compose, compose_one
from calsweep.config.documents import StrPath
from calsweep.config.groups import OwnConfigs
from calsweep.core.errors import InputError, counted
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.engine.inputs import Reuse
from calsweep.io import storage
from calsweep.io.read.carried import carried_settings, columns_in
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster import local, slurm
from calsweep.sweep.jobs.attempt import Outcome, Watcher, attempt_in_turn, record_failure
from calsweep.sweep.jobs.plan import plan_jobs
from calsweep.sweep.jobs.together import judged_together

_OUTPUTS = "outputs"


def compose_for(
    paths: Sequence[str], overrides: Sequence[str], own: OwnConfigs, multirun: bool
) -> tuple[list[Variant], dict[str, Any]]:
    """Compose a run's configs, and give the settings that its sources have brought to them."""
    brought: dict[str, Any] = {}

    @functools.cache
    def carried(in_config: tuple[str, ...], chosen: frozenset[str]) -> dict[str, Any]:
        brought.update(settings := carried_settings(paths or in_config, chosen))
        return settings

    @functools.cache
    def columns(in_config: tuple[str, ...]) -> set[str]:
        return columns_in(paths or in_config, compose_one())

    return compose(overrides, own, multirun, carried, columns), brought


class Sweep:
    def __init__(
        self,
        paths: Sequence[str],
        out: StrPath | None,
        overrides: Sequence[str],
        own: OwnConfigs,
        multirun: bool,
        join: Callable[[Sequence[Config], Sequence[str]], Ranks] | None = None,
    ) -> None:
        """Plan the jobs, and refuse whatever can be refused before any of them starts.

        `join` meets torchrun's other ranks. Those may end their process, so only a command has one.
        """
        variants, self._carried = compose_for(paths, overrides, own, multirun)
        if any(variant.swept.keys() != variants[0].swept.keys() for variant in variants):
            raise InputError("These configs sweep different keys, and a folder holds one set.")
        if out is None:
            of_hydra = variants[0].hydra
            out = of_hydra.get(keys.SWEEP_DIR if variants[0].swept else keys.RUN_DIR)
            out = out or of_hydra.get(keys.RUN_DIR) or of_hydra.get(keys.SWEEP_DIR)
            out = None if out is None else str(out)
        self.cluster = variants[0].config.cluster
        if any(variant.config.cluster != self.cluster for variant in variants):
            raise InputError("-m cannot sweep `cluster` or its keys. Use two runs.")
        ranks = ALONE
        if self.cluster.launcher == "torchrun":
            if join is None:
                raise InputError(
                    "cluster=torchrun is for `torchrun ... -m calsweep run`. From Python, use "
                    "cluster=local or cluster=slurm, with cluster.ranks."
                )
            ranks = join([variant.config for variant in variants], paths)
        if self.cluster.launcher == "slurm":
            slurm.check([*paths, os.fspath(out or "")], [variant.config for variant in variants])
        else:
            for name in {variant.config.device for variant in variants} - {"auto", "cpu"}:
                devices.choose_device(name)
        self._is_dated = out is None
        self.folder = Folder(storage.locate(_OUTPUTS if out is None else out))
        self.folder.check_writable()
        self._reuse = Reuse(ranks)
        folder = None if out is None else self.folder
        self.jobs = judged_together(plan_jobs(paths, variants, folder, self._reuse.parsed))

    def run(self, watcher: Watcher) -> None:
        """Run the jobs, tell the watcher each outcome, and write failures to the table `jobs`."""
        if self._carried:
            said = (re.sub("[' ]", "", f"{key}={value}") for key, value in self._carried.items())
            watcher.note(f"The input sets {' '.join(said)}")
        with self._opened():
            slurm.warn_of_earlier_arrays(self.folder, self.cluster, watcher)
            is_begun = self.cluster.launcher == "slurm" or self.folder.key_columns() is not None
            waiting: list[Outcome] = []
            unrecorded = 0

            def ended(outcome: Outcome) -> None:
                nonlocal is_begun, unrecorded
                is_begun |= not isinstance(outcome.error, InputError)
                if outcome.error:
                    waiting.append(outcome)
                # Bad input alone starts no results folder: a mistyped command leaves no trace.
                while is_begun and waiting:
                    unrecorded += not record_failure(waiting.pop(), self.folder)
                watcher.outcome(outcome)

            self._launch(watcher._replace(outcome=ended))
        if unrecorded:
            watcher.note(f"{counted(unrecorded, 'failure')} could not be written to `jobs`.")

    def _launch(self, watcher: Watcher) -> None:
        if self.cluster.launcher == "local":
            local.launch(self.jobs, self.folder, watcher, self._reuse)
        elif self.cluster.launcher == "slurm":
            slurm.launch(self.jobs, self.folder, watcher, self._reuse)
        else:  # in this process: alone, or as the first of torchrun's ranks
            jobs, done = self.jobs, 0
            if local.may_start_workers(jobs):
                jobs = local.launch_small(jobs, self.folder, watcher, self._reuse)
            for outcome in attempt_in_turn(jobs, self.folder, watcher.progress, self._reuse):
                watcher.outcome(outcome)
                done += 1
            if done < len(jobs):
                watcher.note(f"{counted(len(jobs) - done, 'job')} did not begin. Run it again.")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        """Open the results folder. Without -o it is a new dated one, removed if it stays empty."""
        if self._is_dated:
            self.folder = Folder(storage.locate(_new_dated_folder()))
        self.folder.clear_abandoned()
        try:
            yield
        finally:
            self._reuse = Reuse()
            if self._is_dated:
                with contextlib.suppress(OSError):
                    os.removedirs(self.folder.location.path)


def _new_dated_folder() -> Path:
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        path = Path(_OUTPUTS, stamp if number == 1 else f"{stamp}_{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
