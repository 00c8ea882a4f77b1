"""Settings as config files: the defaults with their meanings, and a job's own."""

import dataclasses
import importlib.resources
import json
import re
from collections.abc import Sequence

import yaml
from omegaconf import OmegaConf

from calsweep.config import forecasts, literal
from calsweep.config.compose import Variant, compose_one
from calsweep.config.keys import STUDY_COLUMNS, as_dict, with_defaults_for, with_values
from calsweep.config.relevant import keys_for
from calsweep.core.errors import without_secrets
from calsweep.core.settings import Config
from calsweep.studies import STUDIES

_LAUNCHERS = "local", "slurm", "torchrun"
_KEY = re.compile(r"( {2})?(\w+):")
_HOW_TO_SEE_MORE = """\
# With a PATH, sweep=NAME, studies=[...] or cluster=NAME, --defaults shows the keys of that job.
# For every key: calsweep run --defaults | less"""


def described() -> str:
    """Write every key with its default and its meaning."""
    return "\n".join([*_lines(), *_of_launchers(_LAUNCHERS)]) + "\n"


def described_for(configs: Sequence[Config], roles: Sequence[str]) -> str:
    """Write only the keys that matter to these configs, on predictions with these roles."""
    shown = set().union(*(keys_for(config, roles) for config in configs))
    shown |= {key.partition(".")[0] for key in shown if key.startswith("histogram.")}  # one line
    own = _defaults_of(roles[0], configs[0]) if len(roles) == 1 else {}
    lines: list[str] = []
    section = ""
    for key, entry in _entries().items():
        if key not in shown:
            continue
        parent, _, name = key.rpartition(".")
        if parent and parent != section:
            lines.append(f"{parent}:")
        section = parent
        if key in own:
            value = yaml.safe_dump([own[key]], default_flow_style=True, width=200).strip()[1:-1]
            entry = [f"{'  ' if parent else ''}{name}: {value}  # for this kind of input"]
        lines += entry
    chosen = {config.cluster.launcher for config in configs}
    lines += _of_launchers([name for name in _LAUNCHERS if name in chosen])
    return "\n".join([*lines, "", _HOW_TO_SEE_MORE]) + "\n"


def _defaults_of(role: str, config: Config) -> dict[str, object]:
    """Give the defaults that a role has in place of those in conf/config.yaml."""
    if of_forecasts := forecasts.defaults_of(role):
        return of_forecasts
    usual = with_values(compose_one(), {"data.classes": config.data.classes})
    suited = with_defaults_for(role, usual)
    keys = (
        key for key in ("metrics", "calibrators") if getattr(suited, key) != getattr(usual, key)
    )
    return {key: getattr(suited, key) for key in keys}


def _lines() -> list[str]:
    """List the lines of conf/config.yaml, with the keys that the studies declare."""
    text = _packaged("config.yaml")
    data, _, rest = text[text.index("\ndata:") + 1 :].partition("\n\n# Where calibrators")
    lines = [
        *data.splitlines(),
        "",
        "  # Read only by the studies that need them. data.judge reads the propensity too.",
    ]
    for key, column in STUDY_COLUMNS.items():
        lines.append(_line(key, str(column.default).replace("None", "null"), column.meaning))
    lines += ["", *f"# Where calibrators{rest}".splitlines(), ""]
    for name, study in STUDIES.items():
        defaults = study.Settings()
        if fields := dataclasses.fields(defaults):
            lines.append(f"{name}:")
        for field in fields:
            value = json.dumps(getattr(defaults, field.name))
            lines.append(_line(field.name, value, field.metadata["meaning"]))
    return lines


def _entries() -> dict[str, list[str]]:
    """Group the lines by their dotted keys, and leave out the headings."""
    entries: dict[str, list[str]] = {}
    section = key = ""
    for line in _lines():
        if match := _KEY.match(line):
            section = section if match[1] else match[2]
            key = f"{section}.{match[2]}" if match[1] else section
            entries[key] = [line]
        elif line.startswith("    "):  # the rest of a comment
            entries[key].append(line)
    return entries


def _of_launchers(names: Sequence[str]) -> list[str]:
    lines = [
        "",
        "cluster: none             # or local, slurm or torchrun, with keys under `cluster`",
    ]
    for name in names:
        of_launcher = _packaged(f"cluster/{name}.yaml").splitlines()
        lines += ["", *(f"# {line.removeprefix('# ')}" for line in of_launcher)]
    return lines


def _packaged(name: str) -> str:
    return (importlib.resources.files("calsweep.conf") / name).read_text("utf-8")


def as_yaml(variant: Variant, paths: Sequence[str], part: str) -> str:
    """Write a composed config as Hydra's --cfg does. `part` is job, hydra or all."""
    shown = OmegaConf.create()
    if part != "hydra":
        settings = as_dict(variant.as_composed)
        settings["data"]["path"] = list(paths) or settings["data"]["path"]
        shown = OmegaConf.create(literal.map_texts(literal.escaped, settings))
    if part != "job":
        for key, value in variant.hydra.items():
            OmegaConf.update(shown, key, value)
    swept = "".join(f"# {key}={value!r}\n" for key, value in variant.swept.items())
    return without_secrets(swept + OmegaConf.to_yaml(shown))


def _line(key: str, value: str, meaning: str) -> str:
    return f"{f'  {key}: {value}':25} # {meaning}"
