"""A job's input, opened: the rows to fit on and the rows to evaluate, each with its predictions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.monitor import Monitor
from calsweep.read import splits
from calsweep.read.budget import cache_budget
from calsweep.read.coded import Groups, encode
from calsweep.read.keys import Keys, key_columns, read_columns, read_folds, read_keys
from calsweep.read.labels import equals, label_columns, missing
from calsweep.read.layout import Layout, find_layout
from calsweep.read.predictions import Predictions
from calsweep.read.screen import RowFilter
from calsweep.read.source import Source
from calsweep.read.unanswered import columns_to_tell_by, find_unanswered
from calsweep.read.units import count_straddlers, random_folds, units_by_id


class Part(NamedTuple):
    predictions: Predictions
    keys: Keys
    dropped: int  # rows of the source that were left out for a bad key


@dataclass(frozen=True)
class Dataset:
    to_evaluate: Part
    to_fit: Part | None
    method: splits.Method
    models: Groups
    fold_names: list[str]  # empty unless cross-fitting
    unlabelled: Keys | None = None  # for a study; their labels mean nothing
    unscored: Keys | None = None  # those of them that the split would have evaluated
    rejected: Keys | None = None  # would have been evaluated, but for a bad key


def open_dataset(
    source: Source,
    fit_source: Source | None,
    layout: Layout,
    config: Config,
    device: torch.device,
    monitor: Monitor,
) -> Dataset:
    data, split = config.data, config.split
    rows = source.rows + (fit_source.rows if fit_source else 0)
    cache_bytes = cache_budget(source.name, rows, config, device)
    predictions = Predictions(source, layout, config, device, cache_bytes)
    method = splits.choose_method(source, config, monitor)
    split_column = split.column if method == "column" else None
    fold_column = split.fold_column if method == "folds" else None
    slice_columns = [column for crossed in config.slices for column in crossed]
    has_truth = layout.role == "confidence" and data.label in source.names and _wants_truth(config)
    others: dict[str, Sequence[str | None]] = {
        **{key: [column] for key, column in config.study_columns.items()},
        **columns_to_tell_by(source, layout, config),
        "slices": slice_columns,
        "split.column": [split_column],
        "split.fold_column": [fold_column],
        "data.label": [data.label if has_truth else None],
    }
    columns = read_columns(source, others | key_columns(layout, data))

    screen = RowFilter(source, drops=data.invalid == "drop")
    to_fit = to_evaluate = screen.kept
    if split_column:
        to_fit, to_evaluate = splits.split_by_column(columns[split_column], source, config)
        is_used = to_fit | to_evaluate
        for name in list(label_columns(layout, data).values())[: config.keeps_unlabelled]:
            is_used = is_used | missing(columns[name])
        screen.ignore(~is_used)
    abstained, has_no_label = find_unanswered(columns, layout, config, screen)
    for name in config.study_columns.values():
        screen.reject(missing(columns[name]), name, lambda _: "the value is null or NaN.")
    keys, models = read_keys(columns, layout, data, screen, abstained, has_no_label)
    coded = {
        name: encode(columns[name]) for name in (*slice_columns, *config.study_columns.values())
    }
    keys, unlabelled, unscored = dataclasses.replace(keys, slices=coded), None, None
    if has_no_label is not None:
        unlabelled = keys.where(has_no_label & screen.kept)
        unscored = keys.where(has_no_label & screen.kept & to_evaluate)
        screen.ignore(has_no_label)
    if has_truth:
        unknown = missing(columns[data.label]) | equals(columns[data.label], data.ignore_label)
        if not (unknown & to_evaluate & screen.kept).any():
            keys = dataclasses.replace(keys, truth=units_by_id([columns[data.label]]))

    fold_names: list[str] = []
    if fold_column:
        folds, fold_names = read_folds(columns[fold_column], fold_column, screen)
        keys = dataclasses.replace(keys, fold=folds)
    if data.id and (column := fold_column or split_column) and to_fit.any():
        sides, kept = to_fit if keys.fold is None else keys.fold, screen.kept
        if count := count_straddlers(keys.unit[kept], keys.model[kept], sides[kept]):
            monitor.warn(
                f"The column {column!r} parts the rows of {counted(count, 'unit')} of data.id, so "
                "calibrators have seen units that they are scored on, which flatters them."
            )
    evaluated = _require_rows(keys.where(to_evaluate & screen.kept), screen)
    if method == "folds" and not fold_column:
        folds = random_folds(evaluated.unit, evaluated.model, models.size, split.folds, split.seed)
        evaluated, fold_names = (
            dataclasses.replace(evaluated, fold=folds),
            list(map(str, range(split.folds))),
        )

    part = Part(predictions, evaluated, screen.dropped)
    fitted = None
    if method == "folds":
        fitted = part
    elif fit_source:
        fitted = _open_fit_source(fit_source, part, models, config, cache_bytes)
    elif split_column and to_fit.any():
        fitted = part._replace(keys=keys.where(to_fit & screen.kept))
    for opened in filter(None, (source, fit_source)):
        monitor.warnings += opened.warnings
    if unlabelled and fold_names:  # no fit has seen them, so any fold's will do
        unlabelled = dataclasses.replace(unlabelled, fold=np.zeros(len(unlabelled), np.int8))
    lost = screen.rejected & to_evaluate if split_column else screen.rejected
    rejected = keys.where(lost) if screen.dropped else None
    return Dataset(part, fitted, method, models, fold_names, unlabelled, unscored, rejected)


def _wants_truth(config: Config) -> bool:
    is_compared = config.compare.baseline is not None
    return is_compared or config.is_gated() or "majority_accuracy" in config.metrics


def _open_fit_source(
    source: Source, evaluated: Part, models: Groups, config: Config, cache_bytes: int
) -> Part:
    layout, other = find_layout(source, config), evaluated.predictions
    if layout.kind != other.layout.kind or layout.class_names != other.layout.class_names:
        raise InputError(
            f"{source.name}: column {layout.columns[0]!r} ({layout.kind}) differs from the "
            f"predictions of {other.source.name} ({other.layout.kind}) in kind or in the order of "
            "its classes. Store the fit rows and the evaluated rows alike."
        )
    screen = RowFilter(source, drops=config.data.invalid == "drop")
    named = key_columns(layout, config.data) | columns_to_tell_by(source, layout, config)
    columns = read_columns(source, named)
    abstained, has_no_label = find_unanswered(columns, layout, config, screen)
    keys, own_models = read_keys(columns, layout, config.data, screen, abstained, has_no_label)
    if has_no_label is not None:
        screen.ignore(has_no_label)

    numbers = {name: number for number, name in enumerate(models.names())}
    as_evaluated = np.array([numbers.get(name, -1) for name in own_models.names()], np.int32)
    keys = dataclasses.replace(keys, model=as_evaluated.take(keys.model))
    predictions = Predictions(source, layout, config, other.device, cache_bytes)
    return Part(predictions, keys.where(screen.kept & (keys.model >= 0)), screen.dropped)


def _require_rows(keys: Keys, screen: RowFilter) -> Keys:
    if not len(keys):
        raise InputError(
            f"{screen.source.name}: no rows are left to evaluate: {screen.dropped:,} were dropped "
            "as invalid, and the others have data.ignore_label, no outcome, a weight of 0 or "
            "another split."
        )
    return keys
