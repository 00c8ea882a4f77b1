"""Settings as config files: the defaults with their meanings, and a job's own."""

import dataclasses
import importlib.resources
import json
from collections.abc import Sequence

from omegaconf import OmegaConf

from calsweep.config import literal
from calsweep.config.compose import Variant
from calsweep.config.keys import STUDY_COLUMNS, as_dict
from calsweep.core.errors import without_secrets
from calsweep.studies import STUDIES


def described() -> str:
    conf = importlib.resources.files("calsweep.conf")
    text = (conf / "config.yaml").read_text("utf-8")
    data, _, rest = text[text.index("\ndata:") + 1 :].partition("\n\n# Where calibrators")
    lines = [
        data,
        "",
        "  # Read only by the studies that need them. data.judge reads the propensity too.",
    ]
    for key, column in STUDY_COLUMNS.items():
        lines.append(_line(key, str(column.default).replace("None", "null"), column.meaning))
    lines += ["", f"# Where calibrators{rest}"]
    for name, study in STUDIES.items():
        defaults = study.Settings()
        if fields := dataclasses.fields(defaults):
            lines.append(f"{name}:")
        for field in fields:
            value = json.dumps(getattr(defaults, field.name))
            lines.append(_line(field.name, value, field.metadata["meaning"]))
    lines += ["", "cluster: none             # or one of these, whose keys go under `cluster`:"]
    for name in "local", "slurm", "torchrun":
        of_launcher = (conf / "cluster" / f"{name}.yaml").read_text("utf-8").splitlines()
        lines += ["", *(f"# {line.removeprefix('# ')}" for line in of_launcher)]
    return "\n".join(lines) + "\n"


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
