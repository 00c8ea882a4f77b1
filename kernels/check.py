"""Small problems that show whether a device's kernels give the CPU's answers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from calsweep import kernels
from calsweep.kernels import cpu, plain
from calsweep.kernels.cuda import driver
from calsweep.kernels.interface import DeviceError, Summands, working_dtype

WIDTHS = (2, 31, 40, 100, 200, 400, 1000, 2500)  # one or more for each mapping of rows to threads
# Well above rounding, as a false alarm would bar a sound card, and far below any real fault.
_TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}
_DRAW_TOLERANCE = 1e-6  # draws are float32, and a CPU without fused multiply-add rounds otherwise


class Finding(NamedTuple):
    kernel: str
    case: str
    error: float  # the largest difference, relative to 1 + the expected value's size
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance


def check(
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    widths: Sequence[int] = WIDTHS,
    sketches: bool = True,
) -> Iterator[Finding]:
    """A GPU against the CPU, and the CPU against plain torch."""
    expected, actual = plain if device.type == "cpu" else cpu, kernels.for_device(device)
    move: Callable[[Tensor], Tensor] = (
        torch.clone if device.type == "cpu" else driver.Uploader(device).upload
    )
    for kernel, case, tolerance, arguments in _problems(dtypes, widths, sketches):
        theirs = getattr(expected, kernel)(*arguments)
        ours = getattr(actual, kernel)(*(_moved(argument, move) for argument in arguments))
        pairs = [(ours, theirs)] if isinstance(ours, Tensor) else zip(ours, theirs, strict=True)
        yield Finding(kernel, case, max(_difference(*pair) for pair in pairs), tolerance)


@functools.cache
def require_sound(
    device: torch.device, dtype: torch.dtype, classes: int | None, sketches: bool = False
) -> None:
    """The short form, on what a job will use. It runs once in a process, unless it fails."""
    dtypes = list(dict.fromkeys([dtype, working_dtype(dtype)]))
    widths = WIDTHS if classes is None else [min(classes, WIDTHS[-1])]
    for finding in check(device, dtypes, widths, sketches):
        if not finding.holds:
            raise DeviceError(
                f"On {device} ({driver.card_name(device)}) the {finding.kernel} kernel differs "
                f"from the CPU's by {finding.error:.2g} on {finding.case}, so the card cannot be "
                "trusted. `calsweep doctor` shows more, and device=cpu runs without the GPU."
            )


def _problems(
    dtypes: Sequence[torch.dtype], widths: Sequence[int], sketches: bool
) -> Iterator[tuple[str, str, float, tuple[Any, ...]]]:
    generator = torch.Generator().manual_seed(0)
    uniform = functools.partial(torch.rand, dtype=torch.float64, generator=generator)
    integers = functools.partial(torch.randint, dtype=torch.int32, generator=generator)
    betas = torch.tensor([[1.0, 0.4], [2.5, 1.0]], dtype=torch.float64)
    for dtype in dtypes:
        for classes in widths:
            rows = 150 if classes <= 32 else 21
            logits, labels = (
                (12 * uniform((rows, classes)) - 6).to(dtype),
                integers(classes, (rows,)),
            )
            logits[0, (labels[0] + 1) % classes] = -math.inf
            labels[1::2] = logits[1::2].argmax(1).int()
            arguments = logits, labels, betas, integers(2, (rows,))
            case = f"{classes:,} classes in {str(dtype).removeprefix('torch.')}"
            yield "score", case, _TOLERANCES[working_dtype(dtype)], arguments
            yield (
                "temperature",
                case,
                _TOLERANCES[working_dtype(dtype)],
                (*arguments, uniform(rows)),
            )
            if sketches and classes == widths[-1]:  # it has one mapping
                yield "sketch", case, _TOLERANCES[torch.float32], (logits[1:], labels[1:])

    # Most rows share a cell and a bucket, so that sums span tiles.
    rows, cuts = 1500, torch.tensor([0.05, 0.1], dtype=torch.float64)
    summands = Summands([uniform(rows), uniform(rows) < 0.5], uniform(rows), cuts)
    yield (
        "tally",
        "bins and buckets",
        _TOLERANCES[torch.float64],
        (summands, (uniform(rows) < 0.1).int(), 2),
    )
    yield "resample", "buckets", _DRAW_TOLERANCE, (uniform((2, 3, 40)), torch.arange(40), 1, 150)
    yield "resample_rows", "units", _DRAW_TOLERANCE, (summands, torch.arange(rows) // 2, 1, 20)


def _moved(argument: Any, move: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(argument, Summands):
        return Summands(*(_moved(field, move) for field in argument))
    if isinstance(argument, list):
        return [move(column) for column in argument]
    return move(argument) if isinstance(argument, Tensor) else argument


def _difference(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.cpu().double(), expected.double()
    return float(
        ((actual - expected).abs() / (1 + expected.abs())).nan_to_num(math.inf, math.inf).max()
    )
