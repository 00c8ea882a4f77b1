"""Check a config's choices, ranges and limits, which its types do not express."""

import itertools
import math
import re
import zoneinfo
from collections.abc import Collection, Iterable
from datetime import UTC
from typing import Any

from calsweep.calibrate.calibrators import CALIBRATORS
from calsweep.config import keys
from calsweep.config.complete import completed
from calsweep.config.forecasts import fits_the_input
from calsweep.core import limits
from calsweep.core.calendar import Length, in_iso_form
from calsweep.core.errors import InputError, listing, require, suggestion
from calsweep.core.settings import Config
from calsweep.stats.metrics import METRICS
from calsweep.studies import STUDIES

_LARGEST_SEED = 2**59
_FEWEST_BUCKETS = 16
_FEW_CHOICES = 5

_CHOICES: dict[str, Collection[str]] = {
    "data.target": ("auto", "top", "positive"),
    "data.invalid": ("error", "drop"),
    "data.due": ("all", "own"),
    "data.absent": ("error", "mask"),
    "data.sequence": ("sum", "mean"),
    "calibrators": CALIBRATORS,
    "compare.calibrator": CALIBRATORS,
    "histogram.scheme": ("width", "mass"),
    "binning.scheme": ("width", "mass", "logit"),
    "binning.closed": ("right", "left"),
    "bootstrap.guard": ("unit", "row"),
    "gate.slices": ("each", "pooled"),
    "gate.looks": ("auto", "once", "many"),
    "metrics": (*METRICS, "temperature"),
    "rank_by": ("confidence", "entropy", "mutual_information"),
    "studies": STUDIES,
}
_RANGES: dict[str, tuple[float, float]] = {
    "split.folds": (2, limits.FOLDS),
    "split.seed": (0, _LARGEST_SEED),
    "temperatures": (limits.LOWEST_TEMPERATURE, limits.HIGHEST_TEMPERATURE),
    "binning.bins": (1, limits.BINS),
    "histogram.bins": (1, limits.BINS),
    "confident_errors": (0, limits.CONFIDENT_ERRORS),
    "bootstrap.resamples": (0, limits.RESAMPLES),
    "bootstrap.seed": (0, _LARGEST_SEED),
    "bootstrap.buckets": (_FEWEST_BUCKETS, limits.BUCKETS),
    "gate.epsilon": (0, 1),
    "gate.min_units": (0, 2**63 - 1),
    "cluster.workers": (1, limits.WORKERS),
    "cluster.ranks": (1, limits.RANKS),
    "cluster.rank_timeout_s": (1, 1_000_000),
    "cluster.tasks": (1, limits.TASKS),
    "cluster.cpus_per_task": (1, limits.WORKERS),
    "cluster.mem_gb": (0.1, 1_000_000),
    "cluster.timeout_min": (1, 1_000_000),
    "cluster.max_num_timeout": (0, 1000),
    "cluster.array_parallelism": (1, limits.JOBS),
}
# A repeat in one of these would write the same rows twice.
_SETS = (
    "calibrators",
    "temperatures",
    "binning.bins",
    "binning.scheme",
    "metrics",
    "slices",
    "studies",
    "data.by",
)


def validated(config: Config) -> Config:
    """Complete the config, drop repeated entries of its lists, and refuse what cannot be run."""
    check_entries(config)
    config = completed(config)
    for key in _SETS:
        distinct = {str(entry): entry for entry in keys.value_of(config, key)}
        config = keys.with_values(config, {key: list(distinct.values())})
    _check_data(config)
    _check_sweep(config)
    _check_slice_bins(config)
    _check_cluster(config)
    is_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", config.device)
    _require(is_device, config, "device", "be auto, cpu, cuda or cuda:N")
    memory = config.memory_gb
    is_size = type(memory) in (int, float) and 0 <= memory < math.inf
    _require(is_size or memory == "auto", config, "memory_gb", "be auto, or a number from 0 up")
    return config


def check_entries(config: Config) -> None:
    """Refuse a value that is wrong whatever the other settings are."""
    # OmegaConf does not check the type of an interpolation.
    for key in keys.MAPPINGS.keys() & keys.TYPES:
        _require(isinstance(keys.value_of(config, key), dict), config, key, "be a mapping")
    for key in keys.TYPES:
        own = config.row_metrics.keys() if key == "metrics" else ()
        _check_values(config, key, (one for one in _entries(config, key) if str(one) not in own))


def _entries(config: Config, key: str) -> list[Any]:
    value = keys.value_of(config, key)
    has_its_own_checks = key in ("gate.rules", "slice_bins", keys.ROW_METRICS, keys.WAYS)
    if has_its_own_checks:
        return []
    if key in keys.MAPPINGS:
        return list(value.values())
    if key == "slices":
        return [column for crossed in value for column in crossed]
    return value if isinstance(value, list) else [] if value is None else [value]


def _check_values(config: Config, key: str, entries: Iterable[Any]) -> None:
    for entry in entries:
        if isinstance(entry, list | dict) or entry is None:
            raise InputError(f"{key}: expected a single value, not {entry!r}.")
        if entry == "" and key not in ("data.classes", "data.ignore_label"):
            raise InputError(f"{key} is empty. Give it a value, or write null for none.")
        if key in _CHOICES and entry not in _CHOICES[key]:
            raise _no_such_choice(config, key, entry)
        if key in _RANGES and not _RANGES[key][0] <= entry <= _RANGES[key][1]:
            low, high = _RANGES[key]
            raise InputError(f"{key}: {entry} is outside the limits, {low:,} to {high:,}.")


def _no_such_choice(config: Config, key: str, entry: str) -> InputError:
    """Make the error for a mistyped choice, with the nearest one or those that fit the input."""
    choices = list(_CHOICES[key])
    if key in ("metrics", "calibrators", "compare.calibrator"):
        choices = [name for name in choices if fits_the_input(config, name)]
    hint = suggestion(entry, choices)
    if hint and len(choices) > _FEW_CHOICES:
        return InputError(f"{key}: {entry!r} is unknown.{hint}")
    return InputError(f"{key}: {entry!r} is not one of {listing(choices)}.{hint}")


def _require(holds: object, config: Config, key: str, demand: str) -> None:
    require(holds, key, f"{demand}, but is {keys.value_of(config, key)!r}")


def _check_data(config: Config) -> None:
    data = config.data
    if data.scale is not None:
        ordered = len(data.scale) == 2 and -math.inf < data.scale[0] < data.scale[1] < math.inf
        demand = f"be [low, high], with low below high, but is {data.scale!r}"
        way_out = "If higher is less sure, name the column with data.uncertainty"
        require(ordered, "data.scale", f"{demand}. {way_out}")
    if data.classes is not None:
        distinct = len(set(map(str, data.classes))) == len(data.classes) > 1
        _require(distinct, config, "data.classes", "list two or more labels, each once")
    _require(data.clip is None or 0 < data.clip < 0.5, config, "data.clip", "lie between 0 and 0.5")
    _require(math.isfinite(data.pass_mark or 0), config, "data.pass_mark", "be a finite number")
    if data.success is not None:
        _require(data.success, config, "data.success", "have at least one entry")
        is_alone = data.pass_mark is None and not data.prediction
        _require(is_alone, config, "data.success", "not go with data.pass_mark or data.prediction")
    _require(
        isinstance(data.members, bool | str), config, "data.members", "be true, false or a column"
    )
    is_apart = data.members not in (*data.by, *(data.id or ()), *itertools.chain(*config.slices))
    demand = "not be in data.by, data.id or slices too, as the members become one prediction"
    _require(is_apart, config, "data.members", demand)
    if data.time_zone != "UTC":
        is_known = data.time_zone in zoneinfo.available_timezones()
        _require(is_known, config, "data.time_zone", "name a zone, such as Europe/Berlin")
    if data.confidence_pattern is not None:
        _check_pattern(config, data.confidence_pattern)
    _require(not isinstance(data.ignore_label, list), config, "data.ignore_label", "be one value")
    _require(config.split.fit != config.split.eval, config, "split.fit", "differ from split.eval")


def _check_pattern(config: Config, pattern: str) -> None:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise InputError(
            f"data.confidence_pattern: {pattern!r} is no regular expression: {error}."
        ) from None
    demand = "have one group, around the number, and any other as (?:...)"
    _require(groups == 1, config, "data.confidence_pattern", demand)


def _check_slice_bins(config: Config) -> None:
    for column, bins in config.slice_bins.items():
        key = f"slice_bins.{column}"
        if isinstance(bins, str) and bins[-1:].isalpha():
            require(Length.read(bins, key).count, key, "be a length above 0")
            continue
        edges = bins if isinstance(bins, list) else []
        times = [in_iso_form(edge) for edge in edges if isinstance(edge, str)]
        if all(times) and len(times) == len(edges):
            edges = [time.replace(tzinfo=time.tzinfo or UTC).timestamp() for time in times if time]
        are_numbers = all(type(edge) in (int, float) and math.isfinite(edge) for edge in edges)
        are_edges = are_numbers and 0 < len(edges) < limits.SLICE_BINS and edges == sorted({*edges})
        is_count = type(bins) is int and 2 <= bins <= limits.SLICE_BINS
        demand = (
            f"be a count from 2 to {limits.SLICE_BINS:,}, or rising edges (numbers, or times such "
            f"as 2026-03-01), or a length such as 1w, but is {bins!r}"
        )
        require(are_edges or is_count, key, demand)


def _check_cluster(config: Config) -> None:
    cluster = config.cluster
    given = sorted(key for key in config.origins.given if key.startswith("cluster."))
    if given and keys.LAUNCHER not in given:
        is_local = {"cluster.workers", "cluster.ranks", "cluster.rank_timeout_s"} >= set(given)
        launcher = "local" if is_local else "slurm"
        raise InputError(f"{given[0]} is set, but no cluster is chosen. Add cluster={launcher}.")
    has_ranks = cluster.launcher != "none" or cluster.ranks in (None, 1)
    _require(has_ranks, config, "cluster.ranks", "go with cluster=local or cluster=slurm")
    one_device = "be 0 or 1, as a process has one device. For more, set cluster.ranks"
    _require(cluster.gpus_per_node in (None, 0, 1), config, "cluster.gpus_per_node", one_device)
    in_time = 0 <= (cluster.signal_delay_s or 0) < 60 * cluster.timeout_min
    _require(in_time, config, "cluster.signal_delay_s", "be shorter than cluster.timeout_min")
    for key in sorted(set(given) - {"cluster.setup"}):  # each becomes a line of sbatch's script
        names = cluster.additional_parameters if key == keys.SBATCH_OPTIONS else {}
        texts = map(str, [*_entries(config, key), *names])
        _require(all(map(str.isprintable, texts)), config, key, "be one line of text")


def _check_sweep(config: Config) -> None:
    for key in ("metrics", "binning.bins", "binning.scheme"):
        _require(keys.value_of(config, key), config, key, "have at least one entry")
    _require(all(config.slices), config, "slices", "name a column in every entry")
    has_calibrator = config.calibrators or config.temperatures
    _require(has_calibrator, config, "calibrators", "have at least one entry")
    if "fixed" in config.calibrators:
        _require(config.temperatures, config, "temperatures", "list the values of `fixed`")
    if config.compare.calibrator == "fixed":
        is_one = len(config.temperatures) == 1
        _require(is_one, config, "temperatures", "have one value, for compare.calibrator=fixed")
    if "temperature" in config.metrics:
        fitted = "temperature" in config.calibrators
        _require(fitted, config, "calibrators", "include temperature for the metric of that name")

    binning, bootstrap = config.binning, config.bootstrap
    most_bins = max(binning.bins)
    if "classwise_ece" in config.metrics:
        has_width = "width" in binning.scheme
        _require(has_width, config, "binning.scheme", "include width for classwise_ece")
        limits.enforce(most_bins, limits.CLASSWISE_BINS, "Bins of classwise_ece", "Use fewer.")
    if isinstance(config.compare.baseline, list):
        is_whole = len(config.compare.baseline) == len(config.data.by) > 0
        _require(is_whole, config, "compare.baseline", "have one value for each column of data.by")
    _require(0 < bootstrap.level < 1, config, "bootstrap.level", "lie between 0 and 1, as 0.95")
    _require(bootstrap.resamples != 1, config, "bootstrap.resamples", "be 0, or 2 or more")
    fewer = "Split the list over several runs."
    limits.enforce(len(config.temperatures), limits.TEMPERATURES, "Fixed temperatures", fewer)
    limits.enforce(len(binning.bins) * len(binning.scheme), limits.BINNINGS, "Binnings", fewer)
    size = most_bins * max(bootstrap.resamples, bootstrap.buckets or 0)
    what = "binning.bins times the larger of bootstrap.resamples and bootstrap.buckets"
    limits.enforce(size, limits.BIN_REPLICATES, what, "Lower one of them.")
