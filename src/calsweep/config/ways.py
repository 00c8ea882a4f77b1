"""`ways`: several ways of getting a confidence for the same rows. Each is a job of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from calsweep.config import keys
from calsweep.config.relevant import keys_of_role
from calsweep.core.errors import InputError, require, suggestion
from calsweep.core.settings import Config

WAY = "way"  # the key column of their results

_OF_A_WAY = (
    *keys.ROLE_NAMES,
    *("confidence_pattern", "sequence", "scale", "clip", "normalize", "absent", "classes"),
    *("correct", "label", "prediction", "success", "pass_mark", "judge", "abstained", "unanswered"),
)


def settings_by_way(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each way's name, with the settings that it lays over the config."""
    require(isinstance(config.ways, dict), keys.WAYS, "be a mapping")
    shared: dict[str, Any] = {}
    if config.compare.baseline is None:
        shared["compare.baseline"] = next(iter(config.ways))
    if "metrics" not in config.origins.given:  # a calibrator can mend the rest, but not the order
        shared["metrics"] = [*config.metrics, "auroc"]
    for name, way in config.ways.items():
        if not isinstance(way, Mapping) or len(way.keys() & set(keys.ROLE_NAMES)) != 1:
            raise InputError(
                f"ways.{name} must name its column with one key of `data`, as in "
                f"ways.{name}.confidence=reply or ways.{name}.answers=samples."
            )
        (role,) = way.keys() & set(keys.ROLE_NAMES)
        for key in way:
            if key not in _OF_A_WAY:
                of_role = keys_of_role(role) - {f"data.{role}"}
                fitting = [one for one in _OF_A_WAY if f"data.{one}" in of_role]
                hint = suggestion(str(key), _OF_A_WAY)
                hint = hint or f" Beside {role}, it takes these of `data`: {', '.join(fitting)}."
                raise InputError(f"ways.{name} cannot set {key!r}.{hint}")
        own = keys.flatten({"data": way})
        if not keys.ANSWERING_ROLES.isdisjoint(own):
            own.setdefault("data.prediction", None)
        yield name, shared | own
