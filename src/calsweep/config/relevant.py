"""Which keys matter to a job: those of its kind of input, and of its studies."""

from collections.abc import Collection

from calsweep.config.keys import COMMON, ROLE_NAMES, TYPES
from calsweep.core.settings import Config
from calsweep.data.kinds import KINDS
from calsweep.data.kinds.forecasts import Forecast
from calsweep.studies import STUDIES

_OF_ANY_INPUT = (
    *("data.labels_path", "data.label", "data.weight", "data.id", "data.by", "data.invalid"),
    *("data.abstained", "data.unanswered", "data.due", "split", "slices", "slice_bins"),
    *("calibrators", "metrics", "bootstrap", "compare", "gate", "device", "memory_gb", "resume"),
)
_OF_CLASSIFIERS = (
    *("data.clip", "data.ignore_label", "temperatures", "histogram", "binning", "row_metrics"),
    *("studies", "confident_errors"),
)
_OF_EVERY_CLASS = "data.members", "data.multilabel", "rank_by"
_OF_ONE_SCORE = "data.correct", "data.judge", "data.classes", "ways"
_OF_FORECASTS = "data.intervals", "data.ignore_label"
_OF_TIMES = "data.time_zone", "data.day_first"
_BESIDE_A_ROLE = {"mean": ("data.std",), "quantiles": ("data.levels",)}
# What a study reads of the keys that it does not declare.
_BESIDE_A_STUDY = {
    "monitor": _OF_TIMES,
    "ood": ("data.ood",),
    "repeats": ("data.condition", "robustness"),
}


def keys_for(config: Config, roles: Collection[str]) -> set[str]:
    """Pick the keys for a job whose predictions have one of these roles.

    With no role, the common keys stand in. A key that the user has set always matters.
    """
    chosen = {key for role in roles for key in keys_of_role(role)} or set(COMMON)
    for name in STUDIES.keys() & set(config.studies):
        chosen |= keys_of_study(name)
    if config.data.judge:
        chosen.add("data.propensity")
    if config.slice_bins:
        chosen.update(_OF_TIMES)
    return chosen | (config.origins.given & TYPES.keys())


def keys_of_role(role: str) -> set[str]:
    """List the keys that apply where data.<role> names the predictions."""
    names = {f"data.{role}", *_OF_ANY_INPUT, *_BESIDE_A_ROLE.get(role, ())}
    for kind in KINDS:
        if kind.role != role:
            continue
        names.update(f"data.{key}" for key in kind.settings)
        if issubclass(kind, Forecast):
            names.update(_OF_FORECASTS)
        else:
            names.update(_OF_CLASSIFIERS, _OF_EVERY_CLASS if kind.has_classes else _OF_ONE_SCORE)
    return _keys_under(names)


def keys_of_study(name: str) -> set[str]:
    """List a study's own settings, and the keys under `data` that it reads."""
    columns = (f"data.{key}" for key in STUDIES[name].columns)
    return _keys_under({name, *columns, *_BESIDE_A_STUDY.get(name, ())})


def named_roles(config: Config) -> list[str]:
    """List the roles whose columns the user has named, also under `ways`."""
    named = [role for role in ROLE_NAMES if getattr(config.data, role)]
    changed = [role for role in named if f"data.{role}" in config.origins.changed]
    given = [role for role in named if f"data.{role}" in config.origins.given]
    ways = [way for way in config.ways.values() if isinstance(way, dict)]
    of_ways = [role for role in ROLE_NAMES if any(role in way for way in ways)]
    return of_ways or changed or (given if len(given) == 1 else [])


def idle_keys(config: Config) -> dict[str, list[str]]:
    """Find the keys that the user has changed for a study that is not running, by those studies."""
    changed = config.origins.typed & config.origins.changed
    # These are read without their study too.
    changed -= {"abstention.credit_handoffs", "data.ood", *_OF_TIMES}
    if config.data.judge:
        changed -= {"data.propensity"}
    idle = {}
    for key in sorted(changed):
        owners = [name for name in STUDIES if key in keys_of_study(name)]
        if owners and set(owners).isdisjoint(config.studies):
            idle[key] = owners
    return idle


def _keys_under(names: Collection[str]) -> set[str]:
    """Spell out the sections among these names."""
    return {key for key in TYPES if key in names or key.partition(".")[0] in names}
