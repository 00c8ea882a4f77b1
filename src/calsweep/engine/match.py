"""Match what metrics, calibrators and studies need with what the input offers.

A default that cannot be met is left out, with a note. The user's own choice is then refused.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from calsweep.calibrate.calibrators import CALIBRATORS
from calsweep.config.keys import with_defaults_for
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, FORECAST, ORDER, OUTCOME, TRUE_CLASS, Offer
from calsweep.core.settings import Config
from calsweep.data.kinds import InputKind
from calsweep.gate.rules import rules_of
from calsweep.stats.metrics import METRICS, needs_of_metric
from calsweep.studies import needs_by_study

# Says why the input lacks an offer, or gives None if it has it.
Lacks = Callable[[Offer], str | None]

# In place of a note for each name that is left out.
_NOTES: dict[Offer, Sequence[str]] = {
    **dict.fromkeys(
        (CONFIDENCE, ORDER), ("There is no confidence, so the metrics that need one are left out.",)
    ),
    OUTCOME: (),
}
_WAYS_OUT = {EVERY_CLASS: "Give logits or probabilities, or data.classes with data.top_logprobs."}


def match(config: Config, kind: InputKind, fit_kind: InputKind | None, monitor: Monitor) -> Config:
    """Return the config as far as the evaluated source and the fit source can serve it."""
    _require_studies(config, kind)
    _require_temperatures(config, kind)
    _require_an_order(config, kind)
    config, lacks = with_defaults_for(kind.role, config), _lacks_of(kind)
    if kind.has_only_order and set(config.calibrators) - {"none"}:
        _require_a_calibrated_gate(config, kind)
        lacks = _lacks_of(kind, CONFIDENCE)  # under the calibrators
    metrics = _met(config, "metrics", config.metrics, kind, lacks, monitor)
    if not metrics and OUTCOME in kind.offers:
        metrics = ["accuracy"]
    calibrators = config.calibrators
    for one in filter(None, (kind, fit_kind)):
        calibrators = _met(config, "calibrators", calibrators, one, _lacks_of(one), monitor)
    if not kind.can_be_calibrated:
        calibrators = ["none"]
    needs = config.needs
    if CONFIDENCE not in kind.offers:
        needs = dataclasses.replace(needs, fit=False, kept_fit_rows=False)
    return dataclasses.replace(config, metrics=metrics, calibrators=calibrators, needs=needs)


def _require_a_calibrated_gate(config: Config, kind: InputKind) -> None:
    for rule in rules_of(config.gate) if config.gate.calibrator == "none" else ():
        if rule.metric in METRICS and CONFIDENCE in METRICS[rule.metric].needs:
            raise InputError(
                f"{kind.source_name}: the rule {rule} needs a probability, and uncalibrated, "
                f"column {kind.columns[0]!r} is none. Set gate.calibrator=platt."
            )


def without_true_class(config: Config, kind: InputKind, monitor: Monitor) -> list[str]:
    """List the metrics that are left where the census has found a row with no true class."""
    why = f"there is no column {config.data.label!r} that has it for every row."
    return _met(config, "metrics", config.metrics, kind, {TRUE_CLASS: why}.get, monitor)


def _lacks_of(kind: InputKind, *more: Offer) -> Lacks:
    return lambda offer: None if offer in (*kind.offers, *more) else kind.why_not(offer)


def _met(
    config: Config, key: str, names: list[str], kind: InputKind, lacks: Lacks, monitor: Monitor
) -> list[str]:
    """Keep the names, from `metrics` or `calibrators`, whose needs are met."""
    paired = config.compare.calibrator if key == "calibrators" else "none"
    gated = {config.gate.calibrator, *(rule.metric for rule in rules_of(config.gate))}
    of_metric = functools.partial(needs_of_metric, config)
    needs_of = of_metric if key == "metrics" else CALIBRATORS.__getitem__
    met = []
    for name in names:
        offer = next(filter(lacks, needs_of(name)), None)
        if offer is None:
            met.append(name)
            continue
        reason = f"{name} needs {offer}, and {lacks(offer)}"
        # Every gate adds accuracy, and where all rows abstain a study gives it.
        where = "gate" if name in gated else "row_metrics" if name in config.row_metrics else key
        where = "compare.calibrator" if name == paired else where
        is_excused = offer == OUTCOME and FORECAST not in kind.offers
        if not is_excused and (name in (*gated, paired) or where in config.origins.typed):
            has_way_out = offer in (CONFIDENCE, ORDER) and FORECAST not in kind.offers
            leave = "Or leave" if has_way_out else "Leave"
            raise InputError(f"{kind.source_name}: {reason} {leave} it out of `{where}`.")
        notes = _NOTES.get(offer, [f"{reason} It is left out."])
        monitor.notes += [note for note in notes if note not in monitor.notes]
    return met


def _require_studies(config: Config, kind: InputKind) -> None:
    offers = kind.offers | {OUTCOME} if config.needs.all_may_abstain else kind.offers
    for name, needs in needs_by_study(config).items():
        for offer in needs.offers:
            if offer not in offers:
                way_out = _WAYS_OUT.get(offer, "Or leave it out of `studies`.")
                raise InputError(
                    f"{kind.source_name}: the study {name} needs {offer}, and "
                    f"{kind.why_not(offer)} {way_out}"
                )


def _require_an_order(config: Config, kind: InputKind) -> None:
    if config.rank_by != "confidence":
        kind.require(f"rank_by={config.rank_by}", METRICS[config.rank_by].needs)


def _require_temperatures(config: Config, kind: InputKind) -> None:
    lowest, highest = kind.temperatures
    for fixed in config.temperatures:
        if CONFIDENCE not in kind.offers:
            fault = f"needs {CONFIDENCE}, and {kind.why_not(CONFIDENCE)}"
        elif not lowest <= fixed <= highest:
            fault = f"is outside {kind.beyond_temperatures}"
        else:
            continue
        raise InputError(
            f"{kind.source_name}: the temperature {fixed:g} {fault} Or leave it out of "
            "`temperatures`."
        )
