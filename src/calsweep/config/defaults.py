"""Every setting with its default and meaning, as one config file."""

import dataclasses
import importlib.resources
import json

from calsweep.config.keys import STUDY_COLUMNS
from calsweep.studies import STUDIES


def described() -> str:
    conf = importlib.resources.files("calsweep.conf")
    text = (conf / "config.yaml").read_text("utf-8")
    data, _, rest = text[text.index("\ndata:") + 1 :].partition("\n\n# Where calibrators")
    lines = [data, "", "  # Read only by the studies that need them."]
    for key, column in STUDY_COLUMNS.items():
        lines.append(_line(key, str(column.default), column.meaning))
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


def _line(key: str, value: str, meaning: str) -> str:
    return f"{f'  {key}: {value}':25} # {meaning}"
