"""Where bins begin and end. Every binning comes down to cuts, with bins (cut, next cut]."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Floats
from calsweep.core.lazy import Tensor
from calsweep.core.settings import BinningSettings

Cuts = npt.NDArray[Any]  # confidences, or levels

# The scheme `logit` parts the log-odds from −12 to 12, and its outer bins reach to 0 and 1. The
# range is fixed, so that sums merge, and figures of different files can be compared.
LOG_ODDS_REACH = 12
# Equal weights that add up to a bin's share exactly must fill it, whatever the rounding.
_MASS_SLACK = 1e-12


class Binning(NamedTuple):
    scheme: str
    bins: int
    edges: Floats  # [bins + 1], as they are reported
    cuts: Cuts  # [bins − 1], as rows are compared with them


def equal_width(settings: BinningSettings, rounded_edges: Callable[[int], Tensor]) -> list[Binning]:
    """Make the binnings of equal width: in the confidence, and then in its log-odds.

    `rounded_edges` gives what counts as on each inner edge of the first kind.
    """

    def cuts(images: Floats) -> Cuts:
        if settings.closed == "right":
            return np.asarray(images.max(axis=0))
        return np.asarray(np.nextafter(images.min(axis=0), -np.inf))

    binnings = []
    for bins in settings.bins if "width" in settings.scheme else []:
        edges = np.arange(bins + 1) / bins
        binnings.append(Binning("width", bins, edges, cuts(rounded_edges(bins).numpy())))
    for bins in settings.bins if "logit" in settings.scheme else []:
        inner = 1 / (1 + np.exp(LOG_ODDS_REACH * (1 - 2 * np.arange(1, bins) / bins)))
        binnings.append(
            Binning("logit", bins, np.concatenate([[0], inner, [1]]), cuts(inner[None]))
        )
    return binnings


def mass_stops(reached: npt.NDArray[np.longdouble], bins: int) -> npt.NDArray[np.intp]:
    """Find where each equal-mass bin but the last ends, in running sums of weight."""
    return first_to_reach(reached, np.arange(1, bins) * (reached[-1] / bins))


def first_to_reach(reached: npt.NDArray[np.longdouble], masses: Any) -> npt.NDArray[np.intp]:
    """Find where running sums of weight first amount to each of these masses."""
    return np.asarray(reached.searchsorted(masses * (1 - _MASS_SLACK)))


def all_cuts(binnings: Sequence[Binning]) -> Cuts:
    return np.unique(np.concatenate([binning.cuts for binning in binnings]))


def shared_cuts(
    binnings: Sequence[Binning], most_cells: int
) -> Iterator[tuple[Cuts, list[Binning]]]:
    """Yield runs of binnings that one tally can serve, each with the union of their cuts."""
    run, union = [binnings[0]], np.unique(binnings[0].cuts)
    for binning in binnings[1:]:
        wider = np.union1d(union, binning.cuts)
        if len(wider) >= most_cells:
            yield union, run
            run, wider = [], np.unique(binning.cuts)
        run, union = [*run, binning], wider
    yield union, run


class Ascending:
    """Levels in ascending order, one for each row, with the rows' weights if they differ."""

    def __init__(self, keys: Cuts, weight: Floats | None, low_bits: int = 0) -> None:
        """Take sorted keys [n], each of which is a level with `low_bits` more bits below it."""
        self._keys, self._low_bits = keys, low_bits
        self._reached = None if weight is None else weight.cumsum(dtype=np.longdouble)
        self.total = len(keys) if self._reached is None else self._reached[-1]

    def __len__(self) -> int:
        return len(self._keys)

    def levels(self, rows: Any) -> Cuts:
        return self._keys[rows] >> self._low_bits  # type: ignore[no-any-return]

    def level_at(self, masses: Any, slack: float = _MASS_SLACK) -> Cuts:
        """Find the least levels that have each of these masses at or below them."""
        masses = masses * (1 - slack)
        if self._reached is not None:
            return self.levels(self._reached[:-1].searchsorted(masses))
        return self.levels(np.ceil(masses).astype(np.intp).clip(1, len(self)) - 1)

    def middles(self, stops: npt.NDArray[np.intp]) -> Any:
        """Return the mass below the middle of each run of rows, given where the runs stop."""
        ends = stops if self._reached is None else self._reached[stops - 1]
        return (ends + np.append(0, ends[:-1])) / 2
