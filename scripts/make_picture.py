"""Draw the README's picture from the demo's results.

python scripts/make_picture.py [FILE]
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import calsweep
from calsweep import cli

MODELS = {"brief": "Trained briefly: underconfident", "overfit": "Overfitted: overconfident"}


def main(file: str | Path = Path(__file__).parents[1] / "docs" / "reliability.png") -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        cli.main(["demo", "-o", folder])
        results = calsweep.load(folder)
    figure = Figure((9.5, 3.7), layout="constrained")
    for ax, (model, title) in zip(figure.subplots(1, 2), MODELS.items(), strict=True):
        calsweep.plot(results, "reliability", ax, model=model).set_title(title, pad=22)
    figure.savefig(file, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
