"""What a small source costs in a large sweep, and what it costs to find that all is done.

    python -m speed.many_sources [--sources 1000]

Times are those of the whole command, with its imports. The peers' pipeline is timed on a few of
the sources.
"""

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
_PEER_SOURCES = 5


def seconds_for(*words: object, command: Sequence[str] = ("run", "device=cpu")) -> float:
    start = time.perf_counter()
    line = [sys.executable, "-m", "calsweep", *command, *map(str, words)]
    subprocess.run(line, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    count, aims = read_sizes(__doc__, sources=1000).sources, Aims()
    print(f"{count:,} sources of {ROWS:,} × {CLASSES} logits on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        scratch, glob = Path(folder), f"{folder}/{{step}}.parquet"
        paths = [
            write_logits(scratch / f"{step}.parquet", ROWS, CLASSES, ROWS, seed=step)
            for step in range(count)
        ]
        theirs = [peers.headline(path, peers.RESAMPLES) for path in paths[:_PEER_SOURCES]]
        headline.check_agreement(headline.run(paths[0], scratch / "check").metrics, theirs[0])

        first, again = (seconds_for(glob, "-o", scratch / "out") for _ in range(2))
        assert calsweep.load(scratch / "out").jobs["status"].to_list() == ["done"] * count
        report = seconds_for(scratch / "out", command=["report"])
        megabytes = (scratch / "out" / "report.html").stat().st_size / 1e6
        seconds = {
            "calsweep": first,
            "the same again": again,
            "calsweep report": report,
            "calsweep, cluster=local": seconds_for(glob, "-o", scratch / "local", "cluster=local"),
            "the peers' pipeline, scaled": count
            * statistics.median(sum(answer.seconds.values()) for answer in theirs),
        }
    table = pl.DataFrame({"work": list(seconds), "seconds": list(seconds.values())})
    print(markdown(table.with_columns(ratio=pl.col("seconds") / first), 2))
    aims.at_most("milliseconds a source", 1000 * first / count, 60)
    aims.at_most("seconds for the same command again", again, 10)
    aims.at_most("seconds for the report", report, 30)
    aims.at_most("MB of the report", megabytes, 10)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
