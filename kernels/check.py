"""Small problems that show whether a device's kernels give the answers of plain torch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from calsweep import kernels
from calsweep.core.errors import DeviceError
from calsweep.kernels import cpu, cuda, plain
from calsweep.kernels.cuda import driver
from calsweep.kernels.interface import Summands
from calsweep.kernels.rows import Derivatives, Predictions, RowKeys, Scores, working_dtype
from calsweep.kernels.tables import ColumnTables, DerivativeTables, Layout, ScoreTables

# One or more for each mapping of rows to threads. The first stands for a binary score.
WIDTHS = (1, 2, 31, 40, 100, 200, 400, 1000, 2500)
# Well above rounding, as a false alarm would bar a sound card, and far below any real fault.
_TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}
_DRAW_TOLERANCE = 1e-6  # draws are float32, and a CPU without fused multiply-add rounds otherwise
_LAYOUT = Layout((2, 3), 4, 5, (0.5, 1.5))
_BETAS = torch.tensor([[1, 0.4], [1, 2.5], [1, 0.7], [1, 1.5]], dtype=torch.float64, device="cpu")
_MOST_SLOTS = 1000


class _Problem(NamedTuple):
    kernel: str
    case: str
    tolerance: float
    arguments: tuple[Any, ...]
    empty_tables: Callable[..., Any] | None = None  # if it adds to some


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
    move: Callable[[Tensor], Tensor] = (
        torch.clone if device.type == "cpu" else driver.Uploader(device).upload
    )
    for problem in _problems(dtypes, widths, sketches):
        theirs = _solve(problem, plain, torch.device("cpu"), torch.clone)
        ours = _solve(problem, kernels.for_device(device), device, move)
        error = max(_difference(*pair) for pair in zip(ours, theirs, strict=True))
        yield Finding(problem.kernel, problem.case, error, problem.tolerance)


@functools.cache
def require_sound(
    device: torch.device, dtype: torch.dtype, classes: int | None, sketches: bool = False
) -> None:
    """The short form, on what a job will use. It runs once in a process, unless it fails."""
    dtypes = list(dict.fromkeys([dtype, working_dtype(dtype)]))
    widths = WIDTHS if classes is None else [min(classes, WIDTHS[-1])]
    widths = [1, 2] if classes == 2 else widths
    for finding in check(device, dtypes, widths, sketches):
        if not finding.holds:
            raise DeviceError(
                f"On {device} ({driver.card_name(device)}) the {finding.kernel} kernel differs "
                f"from the CPU's by {finding.error:.2g} on {finding.case}, so the card cannot be "
                "trusted. `calsweep doctor` shows more, and device=cpu runs without the GPU."
            )


def _solve(
    problem: _Problem, back_end: Any, device: torch.device, move: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """All of the answer that is defined."""
    kernel, arguments = getattr(back_end, problem.kernel), _moved(problem.arguments, move)
    if problem.empty_tables is None:
        answer = kernel(*arguments)
    else:
        allocate: Callable[..., Any] = functools.partial(cpu.HostTables.empty, rows=_MOST_SLOTS)
        if device.type == "cuda":
            allocate = functools.partial(cuda.CardTables.empty, device=device)
        answer = problem.empty_tables(allocate, lambda array: move(torch.from_numpy(array)))
        kernel(*arguments, answer)
    if isinstance(answer, Tensor):
        return [answer.cpu()]
    parts = {}
    for name, part in answer._asdict().items():
        if hasattr(part, "read"):
            parts[name] = torch.from_numpy(np.concatenate([table.terms for table in part.read()]))
        elif isinstance(part, Tensor) and name != "cuts" and part.numel():
            parts[name] = part.cpu()
    for name in Scores._fields[:5] if isinstance(answer, Scores) else ():
        parts[name] = parts[name][..., ~parts["invalid"]]
    return list(parts.values())


def _problems(
    dtypes: Sequence[torch.dtype], widths: Sequence[int], sketches: bool
) -> Iterator[_Problem]:
    generator = torch.Generator().manual_seed(0)
    uniform = functools.partial(torch.rand, dtype=torch.float64, generator=generator)
    for dtype in dtypes:
        for width in widths:
            rows = 150 if width <= 32 else 21
            logits, keys = 12 * uniform((rows, width)) - 6, _keys(rows, max(2, width), generator)
            logits[2, -1] = math.nan
            if width > 1:
                logits[0, (keys.labels[0] + 1) % width] = -math.inf
                keys.labels[1::2] = logits[1::2].argmax(1).int()
            chances = logits.softmax(1) if width > 1 else logits.sigmoid()
            size = f"{width:,} classes" if width > 1 else "a binary score"
            case = f"{size} in {str(dtype).removeprefix('torch.')}"
            for name, values in ("logits", logits), ("probabilities", chances):
                stored = values.to(dtype).squeeze(1)
                given = Predictions(stored, values is chances, width == 1, least_log=-9.0)
                yield from _of_predictions(given, keys, f"{name} of {case}")
            if sketches and width == widths[-1]:  # it has one mapping
                arguments = logits[3:].to(dtype), keys.labels[3:]
                yield _Problem("sketch", case, _TOLERANCES[torch.float32], arguments)

    # Most rows share a cell, so that sums span tiles.
    rows, cuts, exact = (
        1500,
        torch.tensor([0.05, 0.1], dtype=torch.float64),
        _TOLERANCES[torch.float64],
    )
    summands = Summands([uniform(rows), uniform(rows) < 0.5], uniform(rows), cuts)
    yield _Problem("sum_rows", "codes", exact, (uniform((rows, 3)), (uniform(rows) < 0.1).int(), 2))
    yield _Problem(
        "resample", "buckets", _DRAW_TOLERANCE, (uniform((2, 3, 40)), torch.arange(40), 1, 150)
    )
    yield _Problem(
        "resample_rows", "units", _DRAW_TOLERANCE, (summands, torch.arange(rows) // 2, 1, 20)
    )

    rows = 150
    keys, invalid, terms = _keys(rows, 3, generator), uniform(rows) < 0.1, uniform((2, 5, rows))
    by_model = keys._replace(slices=None)
    terms[:, 1].round_()  # the outcomes
    tables = functools.partial(ScoreTables.empty, _LAYOUT, cuts=[np.array([0.3, 0.6])] * 2)
    tables = functools.partial(tables, errors=5, is_of_class_1=True)
    yield _Problem("add_scores", "scores", exact, (terms, invalid, keys), tables)
    derivatives = Derivatives(terms - 0.5, ~invalid & (uniform(rows) < 0.9), invalid)
    yield _Problem(
        "add_derivatives", "terms", exact, (derivatives, by_model, _BETAS), _derivative_tables
    )
    columns = functools.partial(ColumnTables.empty, _LAYOUT, cells=3, columns=5)
    yield _Problem("add_columns", "columns", exact, (terms[0], keys.labels, invalid, keys), columns)


_derivative_tables = functools.partial(
    DerivativeTables.empty, _LAYOUT._replace(slices=_LAYOUT.slices[:1]), groups=4, betas=2
)


def _keys(rows: int, classes: int, generator: torch.Generator) -> RowKeys:
    """For `_LAYOUT`, with two folds."""
    integers = functools.partial(torch.randint, dtype=torch.int32, generator=generator)
    return RowKeys(
        integers(classes, (rows,)),
        first=2**33,
        chosen=torch.arange(rows) % 7 != 5,
        weights=0.5 + torch.rand(rows, dtype=torch.float64, generator=generator),
        models=integers(2, (rows,)),
        slices=integers(3, (1, rows)),
        fold_count=2,
    )


def _of_predictions(predictions: Predictions, keys: RowKeys, case: str) -> Iterator[_Problem]:
    tolerance = _TOLERANCES[working_dtype(predictions.values.dtype)]
    arguments, by_model = (
        (predictions, keys, _BETAS),
        (predictions, keys._replace(slices=None), _BETAS),
    )
    # In the widest gap between confidences, so that rounding moves no row into another bin.
    confidence = np.sort(plain.score(*arguments).confidence.nan_to_num(1).numpy(), axis=None)
    gap = np.diff(confidence).argmax()
    cuts = [confidence[gap : gap + 2].mean(keepdims=True)] * 2
    tables = functools.partial(ScoreTables.empty, _LAYOUT, cuts=cuts)
    yield _Problem("sum_scores", case, tolerance, arguments, tables)
    yield _Problem("score", case, tolerance, arguments)
    yield _Problem("sum_derivatives", case, tolerance, by_model, _derivative_tables)
    yield _Problem("differentiate", case, tolerance, by_model)


def _moved(argument: Any, move: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(argument, tuple | list):
        members = [_moved(member, move) for member in argument]
        return getattr(argument, "_make", type(argument))(members)
    return move(argument) if isinstance(argument, Tensor) else argument


def _difference(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    errors = (actual.double() - expected.double()).abs() / (1 + expected.double().abs())
    if not expected.is_floating_point():  # a row's number must be exact, however large
        errors = (actual != expected).double()
    return float(errors.masked_fill(actual == expected, 0).nan_to_num(math.inf, math.inf).max())
