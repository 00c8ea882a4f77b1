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
    lines += [
        _line(key, str(column.default), column.meaning) for key, column in STUDY_COLUMNS.items()
    ]
    lines += ["", f"# Where calibrators{rest}"]
    for name, study in STUDIES.items():
        defaults = study.Settings()
        for place, field in enumerate(dataclasses.fields(defaults)):
            value = json.dumps(getattr(defaults, field.name))
            lines += [f"{name}:"] * (place == 0) + [
                _line(field.name, value, field.metadata["meaning"])
            ]
    lines += ["", "cluster: none             # or one of these, whose keys go under `cluster`:"]
    for name in "local", "slurm", "torchrun":
        of_launcher = (conf / "cluster" / f"{name}.yaml").read_text("utf-8").splitlines()
        lines += ["", *(f"# {line.removeprefix('# ')}" for line in of_launcher)]
    return "\n".join(lines) + "\n"


def _line(key: str, value: str, meaning: str) -> str:
    return f"{f'  {key}: {value}':25} # {meaning}"
