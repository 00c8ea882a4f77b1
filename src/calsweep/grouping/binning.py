"""Where bins begin and end. Every binning comes down to cuts, with bins (cut, next cut]."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from calsweep.config import schema
from calsweep.grouping.bootstrap import Floats

# Equal weights that add up to a bin's share exactly must fill it, whatever the rounding.
_MASS_SLACK = 1e-12


class Binning(NamedTuple):
    scheme: str
    bins: int
    edges: Floats  # [bins + 1], as they are reported
    cuts: Floats  # [bins − 1], as confidences are compared with them


def exact_edges(bins: int) -> Tensor:
    return torch.arange(1, bins, dtype=torch.float64)[None] / bins


def equal_width(settings: schema.Binning, edge_images: Callable[[int], Tensor]) -> list[Binning]:
    """`edge_images` gives the confidences that count as lying on each inner edge."""
    binnings = []
    for bins in settings.bins if "width" in settings.scheme else []:
        images = edge_images(bins).numpy()
        right = settings.closed == "right"
        cuts = images.max(axis=0) if right else np.nextafter(images.min(axis=0), -np.inf)
        binnings.append(Binning("width", bins, np.arange(bins + 1) / bins, cuts))
    return binnings


def equal_mass(
    settings: schema.Binning, confidence: Tensor, weights: Tensor | None
) -> list[Binning]:
    """Bin k ends at the least confidence with k/bins of the weight at or below it."""
    if "mass" not in settings.scheme:
        return []
    values = confidence.cpu().numpy()
    if weights is None:
        ascending, reached = np.sort(values), None
    else:
        order = np.argsort(values)
        ascending = values[order]
        reached = np.cumsum(weights.cpu().numpy()[order], dtype=np.longdouble)
    binnings = []
    for bins in settings.bins:
        if reached is None:
            last_rows = -(-np.arange(1, bins) * len(values) // bins) - 1
        else:
            last_rows = mass_stops(reached, bins)
        cuts = ascending[last_rows]
        binnings.append(Binning("mass", bins, np.concatenate([[0], cuts, [1]]), cuts))
    return binnings


def mass_stops(reached: npt.NDArray[np.longdouble], bins: int) -> npt.NDArray[np.intp]:
    """Given running sums of weight, where each equal-mass bin but the last ends."""
    return first_to_reach(reached, np.arange(1, bins) * (reached[-1] / bins))


def first_to_reach(reached: npt.NDArray[np.longdouble], masses: Any) -> npt.NDArray[np.intp]:
    """Where running sums of weight first amount to each of these masses."""
    return np.asarray(reached.searchsorted(masses * (1 - _MASS_SLACK)))


def shared_cuts(
    binnings: Sequence[Binning], most_cells: int
) -> Iterator[tuple[Floats, list[Binning]]]:
    """Runs of binnings that one tally can serve, each with the union of their cuts."""
    run: list[Binning] = []
    union: Floats = np.empty(0)
    for binning in binnings:
        wider = np.union1d(union, binning.cuts)
        if run and len(wider) >= most_cells:
            yield union, run
            run, wider = [], np.unique(binning.cuts)
        run, union = [*run, binning], wider
    yield union, run
