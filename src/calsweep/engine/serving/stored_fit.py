"""A fitted calibrator, read back from results."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.calibrate.curves import CHOICE
from calsweep.config import record
from calsweep.config.compose import compose_one
from calsweep.config.ways import WAY
from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.lazy import torch
from calsweep.data.kinds import KINDS, InputKind
from calsweep.data.kinds.class_columns import class_names
from calsweep.data.misreading import AS_SET
from calsweep.io import storage
from calsweep.io.read.chunks import Chunk
from calsweep.io.read.columns import texts
from calsweep.io.read.memory import MemorySource
from calsweep.io.results import schema
from calsweep.io.results.folder import Folder
from calsweep.io.results.frames import Results

_READING = (
    "scale",
    "normalize",
    "clip",
    "absent",
    "members",
)  # the settings that say how a tensor is read

_FIT_ONE = "Run a classifier with calibrators=temperature, or a mean and std with sigma."


class StoredFit(NamedTuple):
    calibrator: str
    source: str
    config: str
    kind: str
    target: str
    classes: int | None
    models: dict[tuple[str | None, ...], dict[str, Any]]  # parameters, by the values of data.by
    looked_misread: bool  # and the user had insisted on its reading

    def input_kind(self) -> InputKind:
        """Make the kind that reads tensors like the predictions that it was fitted on."""
        (kind,) = (kind for kind in KINDS if kind.name == self.kind)
        config = compose_one()
        stored = record.settings_in(self.config)["data"]
        settings = {key: stored[key] for key in stored.keys() & _READING}
        data = dataclasses.replace(config.data, target=self.target, **settings)
        values = torch.empty((0, self.classes or 0) if kind.is_vector else 0, device="cpu")
        layout = Chunk({"predictions": values}, [], "predictions", False)
        return kind(MemorySource(layout, []), ["predictions"], data)

    @property
    def columns(self) -> list[str] | None:
        """The columns of its classes, in order, if a pattern or the parameters depend on that."""
        return next(iter(self.models.values())).get("columns")

    @property
    def applied(self) -> list[str]:
        """The calibrator of each model, which for `best` is its choice."""
        return [parameters.get(CHOICE, self.calibrator) for parameters in self.models.values()]

    def check(self, kind: InputKind, name: str) -> None:
        columns = self.columns or kind.columns
        if (kind.name, kind.target) != (self.kind, self.target):
            raise InputError(
                f"{name}: column {kind.columns[0]!r} is read as {kind.name} "
                f"({kind.target}), but the calibrator was fitted on {self.kind} ({self.target}). "
                "Store them alike."
            )
        if len(kind.columns) > 1 and columns != kind.columns and set(columns) == set(kind.columns):
            raise InputError(
                f"{name}: its classes are in another order than the fit's. List the columns as "
                f"{listing(columns)}."
            )
        fitted, present = class_names(columns), class_names(kind.columns)
        if fitted and present and fitted != present:
            raise InputError(
                f"{name}: its classes are {listing(present)}, but the calibrator was fitted on "
                f"{listing(fitted)}. Use the results of the model that made these predictions."
            )
        if kind.is_vector and kind.classes is not None:
            self.check_classes(kind.classes, True, name)

    def check_classes(self, classes: int, is_fixed: bool, name: str) -> None:
        """Refuse another number of classes. Rows of a plain list may be shorter than the fit's."""
        if self.classes and (classes > self.classes or (is_fixed and classes < self.classes)):
            raise InputError(
                f"{name}: there are {classes:,} classes, but the calibrator was fitted on "
                f"{self.classes:,}. Use the results of the model that made these predictions."
            )


def find_fit(folder: Folder, calibrator: str | None, source: str | None) -> StoredFit:
    """Find the fit on all of a job's fit rows. A choice may be None where there is only one."""
    tables = folder.read()
    fits = tables["calibrators"].filter(pc.field("held_out_fold").is_null())
    with_fits = set(fits["job"].to_pylist())
    done = tables["jobs"].filter(pc.field("status") == "done").to_pylist()
    jobs = [job for job in done if job["job"] in with_fits]
    if not jobs:
        raise InputError(f"{folder.location}: no calibrator was fitted here. {_FIT_ONE}")
    named = [
        job
        for job in jobs
        if source in (None, job["job"], job.get(WAY)) or _is_at(job["source"], source)
    ]
    if len(named) != 1:
        by_key = ([job.get(key) for job in named or jobs] for key in ("source", WAY, "job"))
        choices = next(names for names in by_key if len(set(names) - {None}) == len(names))
        raise InputError(
            f"{folder.location}: choose the job with --source, as one of {listing(choices)}."
        )
    (job,) = named

    fits = fits.filter(pc.field("job") == job["job"])
    names = list(dict.fromkeys(fits["calibrator"].to_pylist()))
    fitted = [name for name in names if name != "none"] or names  # it has only thresholds
    if "best" in fitted:
        fitted = ["best"]
    if fitted == ["temperature", "platt"]:  # as a confidence has by default
        gated = record.settings_in(job["config"])["gate"]["calibrator"]
        fitted = [gated] if gated in fitted else fitted[:1]
    if (calibrator is None and len(fitted) > 1) or calibrator not in (None, *names):
        raise InputError(
            f"{folder.location}: choose with --calibrator, as one of {listing(names)}."
            f"{suggestion(calibrator or '', names)}"
        )
    return _stored(job, fits.filter(pc.field("calibrator") == (calibrator or fitted[0])))


def _is_at(stored: str, given: str | None) -> bool:
    return bool(given and storage.locate(given).absolute == storage.locate(stored).absolute)


def pick_fit(results: Results, name: str, where: Mapping[str, Any]) -> StoredFit:
    """Pick the one fit on all of a job's fit rows with these values in the table `calibrators`."""
    fits = results.calibrators.filter(pl.col("held_out_fold").is_null())
    keys = fits.columns[: fits.columns.index("calibrator")]
    for column, value in {"calibrator": name, **where}.items():
        if column not in (*keys, "calibrator"):
            raise InputError(
                f"There is no key column {column!r}.{suggestion(column, keys)} They are "
                f"{listing(keys)}."
            )
        present = fits[column].unique(maintain_order=True).to_list()
        if not present:
            raise InputError(f"No calibrator was fitted. {_FIT_ONE}")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if value not in present:
            raise InputError(f"No fit has {column}={value!r}. They have {listing(present)}.")
        fits = fits.filter([stored == value for stored in fits[column].to_list()])
    if len(fits) > 1:
        column = next(key for key in [*keys[2:], "source", "job"] if fits[key].n_unique() > 1)
        raise InputError(
            f"There are {len(fits):,} fits of {name}. Choose with {column}=, as one of "
            f"{listing(fits[column].unique(maintain_order=True))}."
        )
    (job,) = results.jobs.filter(job=fits["job"][0], status="done").to_dicts()
    return _stored(job, fits.to_arrow())


def _stored(job: Mapping[str, Any], fits: pa.Table) -> StoredFit:
    if any(fits["at_bound"].to_pylist()):
        raise InputError(
            f"The {fits['calibrator'][0]} fit of {job['source']} ran into a bound, as where no fit "
            "row is wrong, so it would not calibrate new rows. Fit on more rows, or choose another "
            "calibrator. The table `calibrators` has `at_bound`."
        )
    by = schema.key_names(record.settings_in(job["config"])["data"]["by"])
    columns = (texts(fits[name].combine_chunks()).to_pylist() for name in by)
    values = list(zip(*columns, strict=True)) or [()]
    models = dict(zip(values, map(json.loads, fits["parameters"].to_pylist()), strict=True))
    name, kind, classes = fits["calibrator"][0].as_py(), job["input_kind"], job["classes"]
    looked_misread = any(warning.endswith(AS_SET) for warning in job["warnings"])
    return StoredFit(
        name, job["source"], job["config"], kind, job["target"], classes, models, looked_misread
    )
