"""Stored jobs that an earlier calsweep may have got wrong. docs/upgrading.md lists the faults."""

import json
from collections.abc import Iterator, Mapping

import pyarrow as pa

from calsweep.config.schema import Config
from calsweep.machine import REVISION_KEY
from calsweep.metrics import METRICS
from calsweep.read.source import Source
from calsweep.summary import Need


def fault_warnings(tables: Mapping[str, pa.Table], config: Config, source: Source) -> list[str]:
    """Warnings for a skipped job, whose stored results match this config and source."""
    if REVISION_KEY in json.loads(tables["jobs"]["versions"][0].as_py()):
        return []
    said = "Skipped, but it was made by a release with a known fault:"
    warnings = []
    if faults := list(_of_the_first_release(tables, config, source)):
        warnings.append(f"{said} {'; '.join(faults)}. Redo it with resume=false.")
    if source.is_from_inspect:
        warnings.append(
            f"{said} `calsweep import inspect` misread shuffled choices and empty replies. Import "
            "the logs again, and then run this again."
        )
    return warnings


def _of_the_first_release(
    tables: Mapping[str, pa.Table], config: Config, source: Source
) -> Iterator[str]:
    (job,), metrics = tables["jobs"].to_pylist(), tables["metrics"]
    names = set(metrics["metric"].unique().to_pylist())
    ranks = any(METRICS[name].tally.need == Need.LEVELS for name in names & METRICS.keys())
    ranks |= "mass" in config.binning.scheme or bool({"tail", "abstention"} & {*config.studies})
    is_scaled = config.temperatures or {"temperature", "vector", "platt", "beta"} & {
        *config.calibrators
    }
    if ranks and ("logits" in job["input_kind"] or is_scaled):
        yield "confidences that rounded to 0 or 1 were ranked as ties"
    fits = (json.loads(fit) for fit in tables["calibrators"]["parameters"].to_pylist())
    if any(0 < point < 1e-290 for fit in fits for point in fit.get("from", [])):
        yield "the isotonic curve overflowed between tiny confidences"
    paired = tables["comparisons"].select(["metric", "ci_low"]).drop_null()["metric"]
    if any(name.endswith("ece") for name in paired.unique().to_pylist()):
        yield "the interval of a difference in ECE could be too narrow"
    if config.data.scale and "cuda" in job["device"]:
        yield "on a GPU, data.scale moved values off the edges of bins"
    if "resource_consistency" in names:
        yield "resource_consistency counted costs of 0"
    rates = metrics.select(["metric", "param"]).to_pylist() if "abstention_rate" in names else []
    if {"metric": "abstention_rate", "param": None} in rates:  # logged, and not simulated
        for metric, subject in ("panel_size", "the judges"), ("robustness", "robustness"):
            if metric in names:
                yield f"{subject} took no account of abstentions"
    if job["input_kind"] == "binary_probs" and names & {"tail_gap", "aurc", "augrc"}:
        yield "rounding could break the tie between p and 1 − p"
    if "predictability_calibration" in names:
        yield "predictability_calibration had other edges than HAL's"
    if {"metric": "harm", "value": None} in metrics.select(["metric", "value"]).to_pylist():
        yield "harm was null where no run did any"
    flags = tables["gates"].select(["metric", "verdict"]).to_pylist()
    if {"metric": "drift_streak", "verdict": "fail"} in flags:
        yield "drift_streak could be flagged for who is left in the conversations"
    for column in dict.fromkeys(column for columns in config.slices for column in columns):
        if source.frequency_of(column) or pa.types.is_duration(source.type_of(column)):
            yield f"the slices of {column!r} were named by counts"
