"""The Bayesian bootstrap over buckets of units, or in its exact form over the units themselves.

Each unit is hashed into a bucket, and each replicate gives every bucket an Exp(1) weight. The
cost of replicates then does not grow with the rows; a unit's rows stay together; and a unit has
the same weight under every calibrator, slice and model.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl
import torch
from torch import Tensor

from calsweep import kernels
from calsweep.config import schema
from calsweep.kernels.cpu.hashing import hash_into
from calsweep.kernels.interface import Summands
from calsweep.read.units import Units
from calsweep.seeds import Purpose, seed_for

Floats = npt.NDArray[np.float64]

# The exact form still takes the variance within a bin from buckets.
_BUCKETS_BESIDE_EXACT = 2048
_CELL_DRAWS = 1 << 22  # cells × buckets or replicates, held at once for each column
_KEYS_AT_ONCE, _KEPT_DRAWS = 64, 1 << 22


def _draws(seed: int, keys: range, resamples: int, device: torch.device) -> Tensor:
    """Exp(1) draws [keys, R] on the host, as the replicates of buckets that each hold a 1."""
    draws = torch.empty((len(keys), resamples), dtype=torch.float64)
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        some = torch.tensor(keys[first : first + _KEYS_AT_ONCE], device=device)
        ones = torch.eye(len(some), dtype=torch.float64, device=device)
        found = kernels.for_device(device).resample(ones, some, seed, resamples)
        draws[first : first + _KEYS_AT_ONCE] = found.cpu()
    return draws


# On the CPU, drawing costs more than weighing a small tally, and every job draws the same.
_kept_draws = functools.lru_cache(maxsize=1)(_draws)
_kept_few_draws = functools.lru_cache(maxsize=32)(_draws)


class Bootstrap:
    """The draws that all of a job's samples share."""

    def __init__(self, settings: schema.Bootstrap, clustered: bool, device: torch.device) -> None:
        self.resamples, self.level, self.seed = settings.resamples, settings.level, settings.seed
        self.settings, self.is_exact = settings, settings.buckets is None
        self.buckets = (settings.buckets or _BUCKETS_BESIDE_EXACT) if self.resamples else 1
        self.most_cells = _CELL_DRAWS // max(self.buckets, self.resamples)
        self.clustered, self.device = clustered, device
        self.kernels = kernels.for_device(device)
        self._normals: Floats = np.empty((self.resamples, 0))

    @classmethod
    def of(cls, config: schema.Config, device: torch.device) -> "Bootstrap":
        return cls(config.bootstrap, bool(config.data.id), device)

    def _exponentials(self, purpose: Purpose, keys: range) -> Tensor:
        is_kept = self.device.type == "cpu" and len(keys) * self.resamples <= _KEPT_DRAWS // 32
        draw = _kept_few_draws if is_kept else _draws
        return draw(seed_for(purpose, self.seed), keys, self.resamples, self.device)

    def resample(self, sums: Tensor, buckets: Tensor) -> Floats:
        """Replicates [..., R] of the sums [..., G] of these buckets."""
        seed = seed_for(Purpose.WEIGHTS, self.seed)
        if self.device.type != "cpu" or self.buckets * self.resamples > _KEPT_DRAWS:
            return self.kernels.resample(sums, buckets, seed, self.resamples).cpu().numpy()
        draws = _kept_draws(seed, range(self.buckets), self.resamples, self.device)
        return (sums @ (draws if len(buckets) == self.buckets else draws[buckets])).numpy()

    @functools.cached_property
    def phantom(self) -> Floats:
        """The weights [R] of one more unit, which intervals give the worst outcome."""
        return self._exponentials(Purpose.PHANTOM, range(1))[0].numpy()

    def normals(self, count: int) -> Floats:
        """Standard normal draws [R, count], the same for every sample."""
        if missing := range(self._normals.shape[1], count):
            more = torch.special.ndtri(torch.exp(-self._exponentials(Purpose.NOISE, missing)))
            self._normals = np.vstack([self._normals.T, more.numpy()]).T
        return self._normals[:, :count]


@dataclass(frozen=True)
class Sums:
    """Weighted sums by cell. The first axis has the weight, then each column."""

    by_bucket: Floats  # [1 + V, C, G], perhaps without the empty buckets
    counts: npt.NDArray[np.int64]  # [C]
    resample: Callable[
        ..., Floats
    ]  # gives [1 + V, C, R], or those of the first axis that it is given


class Sample:
    """Rows that are summed and resampled together, such as one slice of one model."""

    def __init__(self, bootstrap: Bootstrap, units: Units, weights: Floats | None) -> None:
        self.bootstrap, self.rows = bootstrap, len(units)
        self._units, self.host_weights = units, weights
        self.weights = None if weights is None else self._on_device(weights)
        buckets = hash_into(units, seed_for(Purpose.BUCKETS, bootstrap.seed), bootstrap.buckets)
        keys = np.arange(bootstrap.buckets)
        if self.rows < bootstrap.buckets // 2:  # leave out the empty buckets of a small sample
            keys, places = np.unique(buckets, return_inverse=True)
            buckets = places.astype(np.int32)
        self.host_buckets = buckets
        self._buckets, self.bucket_keys = (
            self._on_device(buckets),
            self._on_device(keys.astype(np.int64)),
        )

    @property
    def is_plain(self) -> bool:
        """Whether rows are independent and weigh the same."""
        return self.weights is None and not self.bootstrap.clustered

    @functools.cached_property
    def weight(self) -> float:
        return float(self.rows if self.host_weights is None else self.host_weights.sum())

    @functools.cached_property
    def _unit_sizes(self) -> tuple[int, float]:
        """The number of units, and the sum of their squared weights."""
        totals = self.host_weights
        if self.bootstrap.clustered and totals is None:  # sorting is several times as fast
            ascending = np.sort(self._units)
            lasts = np.flatnonzero(ascending[1:] != ascending[:-1])
            totals = np.diff(lasts, prepend=-1, append=self.rows - 1).astype(float)
        elif self.bootstrap.clustered:
            rows = pl.DataFrame({"unit": self._units, "weight": totals})
            totals = rows.group_by("unit").agg(pl.sum("weight"))["weight"].sort().to_numpy()
        return (self.rows, self.rows) if totals is None else (len(totals), np.square(totals).sum())

    @property
    def has_repeats(self) -> bool:
        """Whether any unit has more than one row."""
        return self._unit_sizes[0] < self.rows

    def has_fewer(self, units: int) -> bool:
        return self._unit_sizes[0] < units

    @property
    def effective_units(self) -> float:
        return self.weight / self.unit_weight

    @property
    def unit_weight(self) -> float:
        """ΣW²/ΣW over the units' total weights: that of the unit that a random row belongs to."""
        return float(self._unit_sizes[1] / self.weight)

    def sum(self, columns: Sequence[Tensor], cuts: Floats | None = None) -> Sums:
        """Sum the columns, in cells between the cuts on the first if there are any."""
        bootstrap = self.bootstrap
        summands = Summands(
            columns, self.weights, self._on_device(np.empty(0) if cuts is None else cuts)
        )
        tallies = bootstrap.kernels.tally(summands, self._buckets, len(self.bucket_keys))

        def resample(wanted: slice = slice(None)) -> Floats:
            if not bootstrap.is_exact:
                return bootstrap.resample(tallies.sums[wanted], self.bucket_keys)
            keys = self._on_device(self._units.astype(np.int64))
            draws = seed_for(Purpose.WEIGHTS, bootstrap.seed), bootstrap.resamples
            return bootstrap.kernels.resample_rows(summands, keys, *draws)[wanted].cpu().numpy()

        return Sums(tallies.sums.cpu().numpy(), tallies.counts.cpu().numpy(), resample)

    def resample(self, by_bucket: Floats) -> Floats:
        """Replicates [..., R] of any sums [..., G] over this sample's buckets."""
        return self.bootstrap.resample(self._on_device(by_bucket), self.bucket_keys)

    def _on_device(self, array: npt.NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.bootstrap.device)
