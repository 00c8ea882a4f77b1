"""Batches that are DTensors. Each rank takes its own rows, and sketches its own classes.

Ranks then exchange 30 numbers a row, from which each makes the sketch of all classes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from calsweep import kernels
from calsweep.core.lazy import Tensor, torch
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.given import addressable, is_distributed
from calsweep.kernels.interface import SKETCH_BETAS, SKETCH_WIDTH
from calsweep.kernels.rows import is_unlisted, working_dtype


class ClassShards:
    """Logits whose classes are spread over ranks. All of those must call its methods alike."""

    def __init__(self, mesh: Any, placements: list[Any], classes: int) -> None:
        """`placements` has Shard(0) for the dimensions of the mesh that part the classes."""
        self._mesh, self._placements, self.classes = mesh, placements, classes
        self._first = _first_of_this_rank(classes, mesh, placements)

    def of_this_rank(self, logits: Tensor, labels: Tensor, beta: float) -> Tensor:
        """Reduce this rank's logits [n, k] to their peak, the label's, and a sketch of β·logits."""
        dtype, places = working_dtype(logits.dtype), labels - self._first
        peak, own = logits.amax(1, keepdim=True).to(dtype), places.clamp(0, logits.shape[1] - 1)
        scaled = logits if beta == 1 else (logits - peak).mul_(beta)
        sketches = kernels.for_device(logits.device).sketch(scaled, own)
        sketches[:, 0] += self._first
        of_label = logits.gather(1, own.long()[:, None]).to(dtype)
        of_label.masked_fill_((places != own)[:, None], -math.inf)
        return torch.cat([peak, of_label, sketches.to(dtype)], 1)

    def merged(self, ours: Tensor, labels: Tensor, beta: float) -> Tensor:
        """Merge every rank's `of_this_rank` into sketches, as `Kernels.sketch` defines them."""
        every = self._gathered(ours).double()  # [ranks, n, 30]
        peaks, of_label, tops, leads = every[..., :4].unbind(2)
        of_label = of_label.amax(0)
        is_ruled_out = is_unlisted(of_label, peaks.amax(0))
        peaks, of_label = beta * peaks, beta * of_label
        peak, winner = peaks.max(0, keepdim=True)
        is_masked = peaks.isneginf()
        seconds = (peaks - leads).masked_fill(is_masked, -math.inf)
        other_peaks = peaks.scatter(0, winner, -math.inf)
        second = torch.maximum(seconds, other_peaks).amax(0)
        # Each rank's sum is moved to the common z₂, and the peaks but the top one join it.
        nodes = []
        for at, node in enumerate(SKETCH_BETAS):
            sums = every[..., 5 + at].masked_fill(is_masked, 0) + node * (seconds - second)
            nodes.append(torch.cat([sums, node * (other_peaks - second)]).logsumexp(0))
        peak, top, is_alone = peak[0], tops.gather(0, winner)[0], second.isneginf()
        margin = (of_label - second).clamp(max=0).masked_fill(is_ruled_out, -math.inf)
        margin = torch.where(top == labels, peak - second, margin.masked_fill(is_alone, 0))
        tails = torch.stack(nodes, 1).masked_fill(is_alone[:, None], math.log(self.classes - 1))
        sketches = torch.cat([torch.stack([top, peak - second, margin], 1), tails], 1).float()
        is_invalid = ~peak.isfinite() | (labels < 0) | (labels >= self.classes)
        return sketches.masked_fill(is_invalid[:, None], math.nan)

    def outline(self, logits: Tensor) -> Tensor:
        """Give a few numbers a row, which look like probabilities if and only if its logits do."""
        least = logits.amin(1).double()
        ours = torch.stack([least, logits.sum(1, dtype=torch.float32) - least], 1)
        return self._gathered(ours).transpose(0, 1).flatten(1)

    def _gathered(self, ours: Tensor) -> Tensor:
        """Stack every rank's tensor, in the order of their classes."""
        from torch.distributed.tensor import DTensor

        shards = DTensor.from_local(ours[None], self._mesh, self._placements, run_check=False)
        return addressable("logits", shards)


def on_this_rank(arguments: Arguments, may_shard: bool) -> tuple[Arguments, ClassShards | None]:
    """Take this rank's part of any DTensors: some of the batch, and perhaps only some classes.

    Classes are gathered unless it `may_shard`, and so is a sequence, which must stay one unit.
    """
    role = arguments.role or "logits"
    if not is_distributed(getattr(arguments, role)):
        return arguments, None
    with torch.inference_mode(False):  # within it, a DTensor from outside cannot be detached
        return _localised(arguments, role, may_shard)


def _localised(
    arguments: Arguments, role: str, may_shard: bool
) -> tuple[Arguments, ClassShards | None]:
    from torch.distributed.tensor import Replicate, Shard

    values = getattr(arguments, role)

    def only_along(dim: int | None, renamed: int) -> list[Any]:
        is_along = (
            type(one) is Shard and one.dim % values.ndim == dim for one in values.placements
        )
        return [Shard(renamed) if is_sharded else Replicate() for is_sharded in is_along]

    mesh, class_dim, shards = values.device_mesh, arguments.class_dim, None
    has_classes = role != "confidence" and isinstance(class_dim, int) and values.ndim > 1
    class_dim = class_dim % values.ndim if has_classes and class_dim is not None else None
    kept = by_row = only_along(0 if class_dim != 0 else None, 0)
    is_one_hot = getattr(arguments.labels, "shape", None) == values.shape
    if may_shard and role == "logits" and not is_one_hot and class_dim is not None:
        by_class, classes = only_along(class_dim, 0), values.shape[class_dim]
        count = math.prod(mesh.size(at) for at, one in enumerate(by_class) if one.is_shard())
        if count > 1 and classes > max(SKETCH_WIDTH, 2 * count**2):  # so each has two or more
            shards = ClassShards(mesh, by_class, classes)
            pairs = zip(by_row, only_along(class_dim, class_dim), strict=True)
            kept = [of_class if of_class.is_shard() else of_row for of_row, of_class in pairs]
    ours = values.detach().redistribute(mesh, kept).to_local()

    def own_rows(given: Any) -> Any:
        if isinstance(given, Mapping):
            return {name: own_rows(column) for name, column in given.items()}
        if is_distributed(given) and given.shape[:1] == values.shape[:1]:
            if given.device_mesh == mesh:
                return given.detach().redistribute(mesh, by_row).to_local()
            given = given.full_tensor()
        is_column = isinstance(given, list | tuple) or bool(getattr(given, "shape", None))
        if is_column and len(given) == len(values) != len(ours) and class_dim != 0:
            first = _first_of_this_rank(len(values), mesh, by_row)
            return given[first : first + len(ours)]
        return given

    others = {name: own_rows(getattr(arguments, name)) for name in ("labels", "correct", "data")}
    return arguments._replace(**{role: ours}, **others), shards


def _first_of_this_rank(size: int, mesh: Any, placements: list[Any]) -> int:
    """Find where this rank's part begins, of a dimension that is parted as by torch.chunk."""
    first = 0
    for at, placement in enumerate(placements):
        if placement.is_shard():
            step = -(-size // mesh.size(at))
            before = min(size, step * mesh.get_local_rank(at))
            first, size = first + before, min(step, size - before)
    return first
