"""Print constraints that hold each dependency to the lowest version that pyproject.toml allows.

torch, each of whose builds is a large download, and the tests' own tools stay as tested.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
KEPT = "torch", "duckdb", "hypothesis", "mapie", "pytest", "pytest-xdist", "scikit-learn"


def constraints() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    bounds = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(project["dependencies"])))
    tested = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "constraints.txt").read_text("utf-8")))
    return [
        f"{name}=={version}" for name, version in (bounds | {n: tested[n] for n in KEPT}).items()
    ]


if __name__ == "__main__":
    print(*constraints(), sep="\n")
