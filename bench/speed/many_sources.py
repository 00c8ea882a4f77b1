"""What a small source costs in a large sweep, and what it costs to find that all is done.

    python -m speed.many_sources [--sources 1000] [--turns 3]

Times are those of the whole command, with its imports. It is run in turns with the release, which
git supplies. The peers' pipeline is timed on a few of the sources.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import polars as pl

import calsweep
from common import peers
from common.files import write_logits
from common.report import Aims, hardware, markdown, read_sizes
from speed import headline

ROWS, CLASSES = 10_000, 10
_RELEASE = "246ce80"
_PEER_SOURCES = 5


def seconds_for(
    *words: object, command: Sequence[str] = ("run", "device=cpu"), tree: Path | None = None
) -> float:
    start = time.perf_counter()
    line = [sys.executable, "-m", "calsweep", *command, *map(str, words)]
    environment = os.environ | ({"PYTHONPATH": str(tree / "src")} if tree else {})
    subprocess.run(line, check=True, capture_output=True, env=environment)
    return time.perf_counter() - start


def release_in(folder: Path) -> Path:
    folder.mkdir()
    root = Path(__file__).parents[2]
    archive = subprocess.run(
        ["git", "archive", _RELEASE], cwd=root, check=True, capture_output=True
    )
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


def main() -> int:
    sizes, aims = read_sizes(__doc__, sources=1000, turns=3), Aims()
    count = sizes.sources
    print(f"{count:,} sources of {ROWS:,} × {CLASSES} logits on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        scratch, out = Path(folder), Path(folder, "out")
        (scratch / "0").mkdir()
        paths = [
            write_logits(scratch / "0" / f"{step}.parquet", ROWS, CLASSES, ROWS, seed=step)
            for step in range(count)
        ]
        for copy in range(1, 10):
            shutil.copytree(scratch / "0", scratch / str(copy), copy_function=os.link)
        some, every = f"{folder}/0/{{step}}.parquet", f"{folder}/{{run}}/{{step}}.parquet"
        theirs = [peers.headline(path, peers.RESAMPLES) for path in paths[:_PEER_SOURCES]]
        headline.check_agreement(headline.run(paths[0], scratch / "check").metrics, theirs[0])

        def afresh(*words: object, tree: Path | None = None) -> float:
            shutil.rmtree(out, ignore_errors=True)
            return seconds_for(*words, "-o", out, tree=tree)

        release = release_in(scratch / "release")
        afresh(paths[0], tree=release)  # which compiles its kernels
        turns = [(afresh(some, tree=release), afresh(some)) for _ in range(sizes.turns)]
        released, ours = map(statistics.median, zip(*turns, strict=True))
        assert calsweep.load(out).jobs["status"].to_list() == ["done"] * count
        again, report = seconds_for(some, "-o", out), seconds_for(out, command=["report"])
        megabytes = (out / "report.html").stat().st_size / 1e6
        seconds = {
            "calsweep": ours,
            f"the release {_RELEASE}": released,
            "the peers' pipeline, scaled": count
            * statistics.median(sum(answer.seconds.values()) for answer in theirs),
            "cluster=none": afresh(some, "cluster=none"),
            "the same again, all skipped": again,
            "calsweep report": report,
            "ten times the sources": (tenfold := afresh(every)),
            "those again, all skipped": (tenfold_again := seconds_for(every, "-o", out)),
            "--help": (helped := seconds_for(command=["run", "--help"])),
        }
    table = pl.DataFrame({"work": list(seconds), "seconds": list(seconds.values())})
    print(markdown(table.with_columns(ratio=pl.col("seconds") / ours), 2))
    aims.at_most("time over the release's", ours / released, 1 / 3)
    aims.at_most("time for ten times the sources, over that for these", tenfold / ours, 10)
    aims.at_most("milliseconds for each skipped job", 1000 * (tenfold_again - again) / 9 / count, 2)
    aims.at_most("seconds for --help", helped, 0.2)
    aims.at_most("seconds for the report", report, 30)
    aims.at_most("MB of the report", megabytes, 10)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
