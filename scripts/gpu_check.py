"""Everything that needs a real GPU: tests, the kernels' tests under memcheck, and the benchmark.

    python scripts/gpu_check.py [--logs outputs/gpu-check] [STEP ...]

It prints a line for each step, and keeps each one's output in a log. memcheck needs
compute-sanitizer, from the CUDA toolkit. A missed aim of the benchmark is shown, and is no failure.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from calsweep import InputError
from calsweep.data import devices
from calsweep.kernels.cuda import driver

ROOT = Path(__file__).parent.parent
MISSED = 3  # the exit status of a benchmark that missed an aim
PYTEST = sys.executable, "-m", "pytest", "-q", "-m", "hardware"
# The bindings probe the driver as they load, and memcheck would report each probe as an error.
MEMCHECK = "compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=9"


class Step(NamedTuple):
    command: tuple[str, ...]
    shown: str  # a pattern for the lines of its output that sum it up
    passing: tuple[int, ...] = (0,)
    folder: Path = ROOT


STEPS = {
    "tests": Step(PYTEST, r"^(?:FAILED|ERROR) .*|^\d+ \w+.* in .*"),
    "memcheck": Step(
        # Without torch's caching allocator, each tensor has bounds of its own.
        ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *MEMCHECK, *PYTEST, "tests/kernels"),
        r"ERROR SUMMARY.*|^\d+ \w+.* in .*|^env: .*",
    ),
    "benchmark": Step(
        (sys.executable, "-m", "speed.gpu"), r"^MISSED .*", (0, MISSED), ROOT / "bench"
    ),
}


def passes(name: str, step: Step, logs: Path) -> bool:
    log, start = logs / f"{name}.log", time.monotonic()
    with log.open("w") as stream:
        status = subprocess.call(
            step.command, stdout=stream, stderr=subprocess.STDOUT, cwd=step.folder
        )
    verdict = "ok" if status in step.passing else f"FAILED, see {log}"
    print(f"{name}: {verdict} ({time.monotonic() - start:.0f} s)")
    for line in re.findall(step.shown, log.read_text(errors="replace"), re.MULTILINE):
        print(f"    {line}", flush=True)
    return status in step.passing


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--logs", type=Path, default=Path("outputs/gpu-check"))
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}")
    options = parser.parse_args(arguments)
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"there is no step {min(unknown)}")
    try:
        print(driver.card_name(devices.choose_device("cuda")), flush=True)
    except InputError as error:
        parser.error(str(error))
    options.logs.mkdir(parents=True, exist_ok=True)
    outcomes = [passes(name, STEPS[name], options.logs) for name in options.steps or STEPS]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
