"""The Bayesian bootstrap (Rubin 1981) over buckets of units, or in its exact form over the units.

Each unit is hashed into a bucket, and each replicate gives every bucket an Exp(1) weight. The
cost of replicates then does not grow with the rows; a unit's rows stay together; and a unit has
the same weight under every calibrator, slice and model.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import numpy.typing as npt

from calsweep import kernels
from calsweep.core.arrays import Codes, Floats, Indices, Units, send
from calsweep.core.lazy import cpu, scipy, torch
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import BootstrapSettings
from calsweep.data.keys import Keys
from calsweep.kernels.interface import Summands

# The exact form still takes the variance within a bin from buckets.
_BUCKETS_BESIDE_EXACT = 2048
_BUCKETS_OF_PERIODS = 2048  # only periods that are as far apart share one
_CELL_DRAWS = 1 << 22  # cells × buckets or replicates, held at once for each column
_KEPT_DRAWS = 1 << 22
_FEW_SUMS = 10  # a bucket, up to which skipping zeros is faster than a product of matrices


# Kept between jobs, as making them takes a fifth of a small one.
@functools.lru_cache(2)
def _draws(buckets: int, seed: int, resamples: int) -> Floats:
    return cpu.draws(np.arange(buckets), seed, resamples)


@functools.lru_cache(2)
def _blocks(buckets: int, seed: int, resamples: int) -> Floats:
    return cpu.in_blocks(_draws(buckets, seed, resamples))


@functools.lru_cache(2)
def _normals(count: int, seed: int, resamples: int) -> Floats:
    return np.asarray(scipy.special.ndtri(np.exp(-cpu.draws(np.arange(count), seed, resamples))))


class Bootstrap:
    """The draws that all of a job's samples share."""

    def __init__(self, settings: BootstrapSettings, clustered: bool, device: torch.device) -> None:
        self.resamples, self.level, self.seed = settings.resamples, settings.level, settings.seed
        self.is_exact = settings.buckets is None and self.resamples > 0
        self.buckets = (settings.buckets or _BUCKETS_BESIDE_EXACT) if self.resamples else 1
        self.most_cells = _CELL_DRAWS // max(self.buckets, self.resamples)
        self._settings, self.clustered, self._device = settings, clustered, device
        self.guards_rows = clustered and settings.guard == "row"
        self.buckets_seed = seed_for(Purpose.BUCKETS, self.seed)
        self._weights_seed = seed_for(Purpose.WEIGHTS, self.seed)
        self._most_normals = 16
        self.resamples_periods = False  # in place of the units

    def stricter(self, level: float, resamples: int) -> Bootstrap:
        """Copy it at another level, with the same buckets so that it serves the same summary."""
        settings = dataclasses.replace(self._settings, level=level, resamples=resamples)
        return Bootstrap(settings, self.clustered, self._device)

    def with_buckets(self, buckets: int) -> Bootstrap:
        """Copy it with at most this many buckets."""
        fewer = min(buckets, self._settings.buckets or buckets)
        return Bootstrap(
            dataclasses.replace(self._settings, buckets=fewer), self.clustered, self._device
        )

    def of_periods(self) -> Bootstrap:
        """Make one that resamples the periods of data.time, each in a bucket of its own."""
        settings = dataclasses.replace(self._settings, buckets=_BUCKETS_OF_PERIODS, guard="unit")
        bootstrap = Bootstrap(settings, True, self._device)
        bootstrap.resamples_periods = True
        return bootstrap

    def without_draws(self) -> Bootstrap:
        """Copy it with no resamples, and the same buckets."""
        plain = self.stricter(self.level, 0)
        plain.buckets = self.buckets
        return plain

    @property
    def tail(self) -> float:
        """The one-sided error rate of an interval."""
        return (1 - self.level) / 2

    def t_over_z(self, units: npt.ArrayLike) -> Floats:
        """Divide Student's t by the normal quantile, as a variance from few units is uncertain."""
        t = scipy.special.stdtrit(np.maximum(np.asarray(units) - 1, 1), self.tail)
        return np.asarray(t / scipy.special.ndtri(self.tail))

    def stretch(self, units: npt.ArrayLike) -> Floats:
        """Return the small-sample factor for errors. Student's t replaces the normal quantile, and
        replicates of m units show only (m − 1)/(m + 1) of the variance."""
        units = np.maximum(2, units)
        return np.asarray(self.t_over_z(units) * np.sqrt((units + 1) / (units - 1)))

    def units_of(self, keys: Keys) -> Units:
        """Number the rows by what is resampled together."""
        return np.asarray(keys.period, np.int64) if self.resamples_periods else keys.unit

    def buckets_of(self, units: Units) -> Codes:
        if self.resamples_periods:
            return (units % self.buckets).astype(np.int32)
        return cpu.hash_into(units, self.buckets_seed, self.buckets)

    def resample(self, sums: Floats, buckets: Indices | None = None) -> Floats:
        """Draw replicates [..., C, R] of sums [..., C, G].

        G is every bucket, or those that are listed: [G], or [S, G] for sums [..., S, C, G].
        """
        if self.buckets * self.resamples <= _KEPT_DRAWS:
            which = self.buckets, self._weights_seed, self.resamples
            if buckets is None and np.count_nonzero(sums) > _FEW_SUMS * self.buckets:
                matrix = torch.from_numpy(np.ascontiguousarray(sums))
                return (matrix @ torch.from_numpy(_draws(*which))).numpy()
            buckets = np.arange(self.buckets) if buckets is None else buckets
            listed = np.broadcast_to(buckets, (*sums.shape[:-2], sums.shape[-1]))
            flat = sums.reshape(-1, *sums.shape[-2:]), listed.reshape(-1, sums.shape[-1])
            replicates = cpu.weigh(*flat, _blocks(*which), self.resamples)
            return replicates.reshape(*sums.shape[:-1], self.resamples)
        if buckets is not None and buckets.ndim == 2:
            by_slice = zip(np.moveaxis(sums, -3, 0), buckets, strict=True)
            return np.stack([self.resample(*one) for one in by_slice], axis=-3)
        keys = send(np.arange(self.buckets) if buckets is None else buckets, self._device)
        back_end, there = kernels.for_device(self._device), send(sums, self._device)
        return back_end.resample(there, keys, self._weights_seed, self.resamples).cpu().numpy()

    def resample_rows(self, summands: Summands, units: Units) -> Floats:
        """Draw the exact form's replicates [1 + V, C, R] of rows on the host."""
        there = functools.partial(send, device=self._device)
        weights = None if summands.weights is None else there(summands.weights)
        summands = Summands(list(map(there, summands.columns)), weights, there(summands.cuts))
        resample = kernels.for_device(self._device).resample_rows
        return resample(summands, there(units), self._weights_seed, self.resamples).cpu().numpy()

    @functools.cached_property
    def phantom(self) -> Floats:
        """The weights [R] of one more unit, which intervals give the worst outcome."""
        seed = seed_for(Purpose.PHANTOM, self.seed)
        return np.asarray(cpu.draws(np.arange(1), seed, self.resamples)[0])

    def normals(self, count: int) -> Floats:
        """Return standard normal draws [count, R], the same for every sample."""
        # Only a few sizes are made, and the largest so far serves all.
        self._most_normals = most = max(1 << (count - 1).bit_length(), self._most_normals)
        return _normals(most, seed_for(Purpose.NOISE, self.seed), self.resamples)[:count]
