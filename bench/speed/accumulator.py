"""An Accumulator beside torchmetrics' ECE, and its memory. Linux only.

    python -m speed.accumulator [--percent 100]

A time is that of all the updates of one epoch, with whatever they sketch, score or fold. Each
side's `compute` is timed apart. Their ECEs of the first batch must agree.
"""

import sys
import warnings
from functools import partial
from typing import Any

import polars as pl
import torch
from torch import Tensor
from torchmetrics.classification import MulticlassCalibrationError

import calsweep
from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes, with_peak

SMALL, MERGED = 256, 50_000
# Classes, the rows of a large batch, and the rows of an epoch.
SHAPES = (10, 262_144, 4_194_304), (1000, 16_384, 131_072), (50_000, 2048, 4096)
SETTINGS = {"a fit": [], "no fit": ["calibrators=none"]}
DISTINCT_BYTES = 64 << 20


def batches_of(classes: int, size: int, rows: int) -> list[tuple[Tensor, Tensor]]:
    """Return an epoch's batches, which repeat a few distinct ones."""
    count, distinct = max(1, rows // size), []
    for _ in range(min(count, max(1, DISTINCT_BYTES // (4 * classes * size)))):
        logits = torch.randn(size, classes).mul_(4)
        labels = torch.multinomial((logits / 1.5).softmax(1), 1)[:, 0]
        distinct.append((logits, labels))
    return [distinct[number % len(distinct)] for number in range(count)]


def epoch(meter: Any, batches: list[tuple[Tensor, Tensor]]) -> None:
    meter.reset()
    for batch in batches:
        meter.update(*batch)


def race(classes: int, size: int, rows: int) -> dict[str, Any]:
    batches = batches_of(classes, size, rows)
    meters: dict[str, Any] = {name: calsweep.Accumulator(own) for name, own in SETTINGS.items()}
    peers = {
        "torchmetrics": MulticlassCalibrationError(classes, compute_with_cache=False),
        "unchecked": MulticlassCalibrationError(classes, validate_args=False),
    }
    for meter in (*meters.values(), peers["torchmetrics"]):  # its float32 sums drift on more rows
        epoch(meter, batches[:1])
    for meter in meters.values():
        difference = meter.compute().to_dict()["ece"] - float(peers["torchmetrics"].compute())
        assert abs(difference) < 1e-3, difference
    seconds = medians(
        {n: partial(epoch, meter, batches) for n, meter in (meters | peers).items()}, 5
    )
    finish = medians({"ours": meters["a fit"].compute, "theirs": peers["torchmetrics"].compute}, 3)
    return {
        "classes": classes,
        "batch": size,
        **{f"{name}, µs": round(seconds[name] / len(batches) * 1e6) for name in seconds},
        **{f"{name} ×": seconds["torchmetrics"] / seconds[name] for name in SETTINGS},
        "compute, s": finish["ours"],
        "theirs, s": finish["theirs"],
    }


def memory(name: str, shape: tuple[int, ...], rows: int) -> dict[str, Any]:
    """What the peak adds, once a few batches have loaded the kernels."""
    meter: Any = calsweep.Accumulator(SETTINGS["no fit"])
    meter = MulticlassCalibrationError(10) if name == "torchmetrics" else meter
    batch = torch.randn(*shape, 10), torch.randint(10, shape)

    def work(count: int) -> None:
        epoch(meter, [batch] * count)
        meter.compute()

    work(2)
    _, seconds, added = with_peak(partial(work, rows // batch[1].numel()))
    return {"work": name, "batch": str([*shape, 10]), "seconds": seconds, "MB added": added}


def memory_of_merges(rows: int) -> dict[str, Any]:
    """The same, where each batch comes in an accumulator of its own."""
    total, small = (calsweep.Accumulator(SETTINGS["no fit"]) for _ in range(2))
    batch = torch.randn(MERGED, 10), torch.randint(10, (MERGED,))

    def work(count: int) -> None:
        total.reset()
        for _ in range(count):
            epoch(small, [batch])
            total.merge(small)
        assert total.compute().jobs["rows_evaluated"].item() == count * MERGED

    work(2)
    _, seconds, added = with_peak(partial(work, rows // MERGED))
    return {"work": "merges", "batch": str([MERGED, 10]), "seconds": seconds, "MB added": added}


def main() -> int:
    percent, aims, table = read_sizes(__doc__, percent=100).percent, Aims(), []
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"On {hardware()}")
    for classes, large, rows in SHAPES:
        for size, aim in (SMALL, 1), (large, 3):
            found = race(classes, size, rows * percent // 100)
            table.append(found)
            for name in SETTINGS:
                aims.at_least(
                    f"{classes:,} classes, {size:,} rows, {name}", found[f"{name} ×"], aim
                )
    print(markdown(pl.DataFrame(table), 2))

    runs = ("calsweep", (4096,)), ("calsweep", (256, 16)), ("torchmetrics", (4096,))
    table = [in_new_process(memory, *run, 1_000_000 * percent) for run in runs]
    table.insert(2, in_new_process(memory_of_merges, 1_000_000 * percent))
    print(f"{1_000_000 * percent:,} rows", markdown(pl.DataFrame(table), 1), sep="\n")
    aims.at_most("MB added with nothing to fit", max(row["MB added"] for row in table[:3]), 100)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
