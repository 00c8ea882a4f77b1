"""What a job records of its config and input, and whether a stored job is still current."""

import json
import re
from collections.abc import Iterable
from typing import Any

from calsweep.config import keys, literal
from calsweep.config.keys import ROLE_NAMES
from calsweep.core.errors import without_secrets
from calsweep.core.settings import Config
from calsweep.io import storage

# These change no result. What the paths lead to is in the job's id and fingerprint.
_INCIDENTAL = ("data.path", "data.labels_path", "device", "memory_gb", "resume")
# These add rows, verdicts or intervals, but change no value.
_OF_NO_VALUE = (
    *("gate.", "compare.", "bootstrap.", "metrics", "calibrators", "temperatures", "slice"),
    *("studies", "binning.bins", "binning.scheme", "binning.add_logit", "data.due", "ways"),
    "confident_errors",
)
_PAIR = re.compile(r"(\\\\)|\\ud[89ab]..\\ud[c-f]..")


def recorded_config(config: Config, role: str | None = None) -> str:
    """Write the config as JSON, with the prediction column and its defaults explicit for a rerun.

    `cluster` is left out: it is specific to a site, and its commands may hold secrets.
    """
    settings = keys.as_dict(keys.with_defaults_for(role, config))
    del settings["cluster"]
    data, split = settings["data"], settings["split"]
    data["path"] = data["path"] and list(map(without_secrets, data["path"]))
    data["labels_path"] = data["labels_path"] and without_secrets(data["labels_path"])
    split["fit_path"] = split["fit_path"] and without_secrets(split["fit_path"])
    if isinstance(config.compare.baseline, str):
        settings["compare"]["baseline"] = without_secrets(config.compare.baseline)
    if role:
        data |= dict.fromkeys(set(ROLE_NAMES) - {role})
    text = json.dumps(settings)
    if "${" in text:
        text = json.dumps(literal.map_texts(literal.escaped, settings))
    # It is read again as YAML, which takes an escaped pair of surrogates for two characters.
    if "\\u" not in text:
        return text
    return _PAIR.sub(lambda match: match[1] or json.loads(f'"{match[0]}"'), text)


def logins_in(configs: Iterable[Config], paths: Iterable[str] = ()) -> list[str]:
    """List the credentials in all URIs, each as it was typed and as a `Location` spells it."""
    uris = list(paths)
    for config in configs:
        uris += config.paths()
    return [login for both in dict.fromkeys(map(storage.logins_of, uris)) for login in both]


def settings_in(recorded: str) -> dict[str, Any]:
    return dict(literal.map_texts(literal.unescaped, json.loads(recorded)))


def gives_the_same(recorded: str, config: Config, role: str | None) -> bool:
    """Whether a recorded config gives the same results. Newer keys must have their defaults."""
    current = recorded_config(config, role)
    if current == recorded:
        return True
    then, now = _decisive(recorded), _decisive(current)
    is_same = all(then[key] == now[key] for key in now.keys() & then.keys())
    return is_same and config.origins.changed.isdisjoint(now.keys() - then.keys())


def differences(first: str, second: str) -> list[str]:
    """List the settings in which two recorded configs give other figures for the same rows."""
    ours, theirs = _decisive(first), _decisive(second)
    of_figures = (key for key in ours.keys() & theirs.keys() if not key.startswith(_OF_NO_VALUE))
    return sorted(key for key in of_figures if ours[key] != theirs[key])


def _decisive(recorded: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings_in(recorded).items():
        is_section = name in keys.SECTIONS
        flat |= {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
    flat["split.fit_path"] = bool(flat["split.fit_path"])
    return {key: repr(value) for key, value in flat.items() if key not in _INCIDENTAL}
