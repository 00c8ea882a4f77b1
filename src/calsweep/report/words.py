"""Metrics, slices, rules and numbers in a reader's words."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from calsweep.core.settings import GateSettings, looks_often
from calsweep.gate.rules import POOLED_ECE, WORSE_BY, Rule, rules_of
from calsweep.io.results import text
from calsweep.io.results.schema import DISCOVERED_GAP, WHOLE
from calsweep.io.results.text import Row, key_text
from calsweep.stats.metrics import METRICS
from calsweep.studies import STUDIES, flags_of, traits_with
from calsweep.studies.conformal import Conformal

AS_IT_IS = "uncalibrated"
WHAT_ECE_IS = (
    "ECE, the expected calibration error, is the mean distance between how sure a model is and how "
    "often it is right. 0 is perfect, and 0.05 is 5 percentage points."
)

WHAT_ITS_ERRORS_ARE = (
    "The quantile error is the mean distance between a quantile's level and the share of outcomes "
    "below it. The coverage error is the same for central intervals. 0 is perfect, and 0.05 is 5 "
    "percentage points."
)

UNWEIGHTED = {f"weighted_{name}": name for name in METRICS}  # of the study verification
BY_K = "pass_hat_k", "pass_at_k"
ECES = {POOLED_ECE} | {name for name, traits in traits_with(STUDIES).items() if traits.is_ece}

_SPELLED = {name: name.upper() for name in ("ece", "rmsce", "mce", "nll", "auroc", "lac", "aps")}
_SPELLED |= {name: name.upper() for name in ("ood", "aupr", "fpr95", "mae", "rmse", "crps", "wis")}
_SPELLED |= {"brier": "Brier score", "cox": "Cox", "f": "F"}
# {0} is the figure's `param`, and {1} the same as a percentage.
_WITH_PARAM = {
    "pass_hat_k": "share of tasks where all {0} runs succeed",
    "pass_at_k": "share of tasks where one of {0} runs succeeds",
    "tail_gap": "gap on the most confident {1}",
    "tail_ece": "ECE on the most confident {1}",
    "confident_error_rate": "error rate at a confidence of {1} or more",
    "turn_gap": "gap at turn {0}",
    "turn_reach": "conversations that reach turn {0}",
    "severity_cvar": "mean severity of the worst {1} of runs",
    "confident_severity": "share of severity at a confidence of {1} or more",
    "interval_coverage": "coverage of the {1} interval",
    "interval_width": "width of the {1} interval",
    "quantile_coverage": "share of outcomes below the {1} quantile",
    "spread_coverage": "coverage at a width of {0}",
    "verified_share": "verified share in the bin up to {1}",
}
_NEAR_AN_END = 5  # percentage points
_OF_ESCALATION = "escalation_threshold", "escalation_share", "escalation_error"
_LEARNED = "learned", "learned_exploring", "learned_probing"
_RANDOM = [f"{by}_{how}" for by in ("stated", "calibrated") for how in ("exploring", "probing")]
_QUALIFIED = {
    **dict.fromkeys(_OF_ESCALATION, "for an error rate of {1}"),
    **dict.fromkeys(Conformal.metrics, "for α = {0}"),
    **{f"{name}_{of}": "at a rate of {1}" for name in _RANDOM for of in ("share", "accuracy")},
    **{f"{name}_{of}": "in round {0}" for name in _LEARNED for of in ("share", "accuracy")},
}
_CALIBRATORS = {
    "temperature": "temperature scaling",
    "vector": "vector scaling",
    "matrix": "matrix scaling",
    "dirichlet": "Dirichlet calibration",
    "best": "the calibrator that best chose",
    "sigma": "scaling of σ",
    "platt": "Platt scaling",
    "beta": "beta calibration",
    "isotonic": "isotonic regression",
    "histogram": "histogram binning",
}


def spelled(metric: str) -> str:
    if metric == "observed_expected":
        return "ratio of observed to expected"
    return " ".join(_SPELLED.get(word, word) for word in metric.split("_"))


def title(metric: str) -> str:
    return capitalised(spelled(metric))


def described(metric: str, param: float | None) -> str:
    """Name a metric with its `param`, as in "gap at turn 3"."""
    if param is None and metric in BY_K:  # a rule for every k
        return _WITH_PARAM[metric].format("k")
    if param is None:
        return spelled({DISCOVERED_GAP: "gap", POOLED_ECE: "ece"}.get(metric, metric))
    qualifier = _QUALIFIED.get(metric, "at a threshold of {1}")
    template = _WITH_PARAM.get(metric, f"{spelled(metric)} {qualifier}")
    return template.format(f"{param:g}", f"{100 * param:g}%")


def quantity(row: Row) -> str:
    """Name what a check is about."""
    what = described(row["metric"], row["param"])
    return f"absolute {what}" if row["absolute"] else what


def method(how: str) -> str:
    return _CALIBRATORS.get(how, how)


def after(how: str) -> str:
    return "" if how == AS_IT_IS else f" after {method(how)}"


def place(row: Row) -> str:
    by = row["slice_by"]
    if row["metric"] == DISCOVERED_GAP and by != WHOLE:
        return f"where {row['slice']}"
    if row["metric"] == POOLED_ECE:
        return f"with its slices by {by} pooled"
    return "overall" if by == WHOLE else f"where {by} is {key_text(row['slice'])}"


def figure(row: Row, digits: int = 3) -> str:
    """Write a row's value with its interval, and an infinite value as a word."""
    cell = text.figure(row, digits)
    return str(cell if math.isfinite(row["value"] or 0) else cell._replace(text="infinite"))


def apart(old: Row, new: Row) -> tuple[str, str]:
    """Write an old value, and a new one with its interval, in enough digits to tell them apart."""
    digits = digits_apart(old["value"], new["value"])
    return figure(old | {"ci_low": None}, digits), figure(new, digits)


def numbers_apart(first: float, second: float) -> tuple[str, str]:
    digits = digits_apart(first, second)
    return f"{first:.{digits}f}", f"{second:.{digits}f}"


def digits_apart(*numbers: float | None) -> int:
    """Count the decimals, three at least, that show each number and each one's difference."""
    known = sorted(number for number in numbers if number is not None)
    steps = (text.decimals(high - low, 1) for low, high in itertools.pairwise(known))
    return max(3, text.decimals(max(map(abs, known), default=0), 2), *steps)


def points(share: float) -> str:
    """Write a share as percentage points, to two significant digits."""
    size = abs(100 * share)
    return f"{size:.{0 if size >= 9.95 else text.decimals(size, 2)}f} points"


def percent(share: float) -> str:
    return percents(share)[0]


def percents(*shares: float) -> list[str]:
    """Write shares as percentages that differ if they do, with three digits near all or nothing."""
    rarer = [100 * min(share, 1 - share) for share in shares]
    digits = [text.decimals(size, 2) for size in rarer if 0 < size < _NEAR_AN_END]
    if digits and max(rarer) < _NEAR_AN_END:
        digits.append(text.decimals(max(rarer), 3))
    steps = [100 * (high - low) for low, high in itertools.pairwise(sorted(shares))]
    digits += [min(text.decimals(step, 1), 2) for step in steps if 0 < step < 1]
    if len(shares) == 1:  # with no zeros at its end, as it may be a level or an edge
        return [f"{round(100 * shares[0], max(digits, default=0)):.10g}%"]
    return [f"{share:.{max(digits, default=0)}%}" for share in shares]


def series(names: Sequence[str]) -> str:
    """Join names as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def about(number: float) -> str:
    """Write a number to two significant digits."""
    return f"{float(f'{number:.2g}'):,.12g}"


def capitalised(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def demand(side: str, bound: float) -> str:
    if side == WORSE_BY:
        return f"at most {bound:g} worse than the baseline's"
    return f"at {'least' if side == 'min' else 'most'} {bound:g}"


def gate_of(config: dict[str, Any], signed: Collection[str], sliced: Collection[str]) -> str:
    """Say what a job's gate asks. The `signed` metrics are judged by their absolute value, and only
    the `sliced` ones have results on slices."""

    def asked(rule: Rule) -> str:
        is_unsliced = config["slices"] and rule.metric not in sliced
        slices = rule.slices or ([WHOLE] if is_unsliced else [])
        names = ("overall" if name == WHOLE else f"on {name}" for name in slices)
        only = f" (only {' and '.join(names)})" if slices else ""
        check = {"metric": rule.metric, "param": rule.param, "absolute": rule.metric in signed}
        return f"{quantity(check)} {demand(rule.side, rule.bound)}{only}"

    gate = GateSettings(**config["gate"])
    said = f"To pass, a model must be shown to meet: {'; '.join(map(asked, rules_of(gate)))}."
    if slicings := " and by ".join(map(", ".join, config["slices"])):
        each = "for the pooled slices" if gate.slices == "pooled" else "in each slice"
        said += f" Rules apply overall, and {each} by {slicings}."
    if gate.calibrator != "none":
        said += f" It is judged after {method(gate.calibrator)}."
    for flag in flags_of(config["studies"]):
        said += f" It must also have no flag for {flag}."
    if looks_often(gate, config["studies"]):
        said += " Its verdicts hold however often it is run on growing data."
    if gate.min_units > 1:
        said += f" Slices of under {gate.min_units:,} units are skipped."
    return said
