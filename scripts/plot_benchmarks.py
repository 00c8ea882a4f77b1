"""Draw the benchmarks' picture from the first table of docs/benchmarks.md.

python scripts/plot_benchmarks.py [FILE]
"""

import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from calsweep.report import marks

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PICTURE = PAGE.with_suffix(".png")


class Result(NamedTuple):
    work: str
    peer: str
    ratio: str  # as the page writes it: "2.58", or "403 to 55,865"


def read_results(page: str) -> list[Result]:
    """Return the rows of the page's first table."""
    table = next(block for block in page.split("\n\n") if block.startswith("|"))
    _header, _rule, *rows = table.splitlines()
    return [Result(*(cell.strip() for cell in row.strip("|").split("|"))) for row in rows]


def main(file: str | Path = PICTURE) -> None:
    results = read_results(PAGE.read_text("utf-8"))
    figure = Figure((9.5, 4.6), layout="constrained")
    ax = figure.subplots()
    for place, result in enumerate(results):
        ends = [float(end.replace(",", "")) for end in result.ratio.split(" to ")]
        ax.plot(ends, [place] * len(ends), "o-", color=marks.PALETTE[1], linewidth=2.5)
        ax.annotate(
            result.ratio, (ends[-1], place), (8, 0), textcoords="offset points", va="center"
        )
    ax.axvline(1, color=marks.GREY, linestyle="--", linewidth=1)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set_xlim(0.7, 15 * ax.dataLim.xmax)  # with room for the last label
    labels = [f"{result.work}\nbeside {result.peer}" for result in results]
    ax.set_yticks(range(len(results)), labels, fontsize="small")
    ax.invert_yaxis()
    marks.finish(ax, "Times as fast as the peer (the dashed line is the same speed)", "")
    figure.savefig(file, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
