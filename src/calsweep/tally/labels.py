"""The share of each label, which is all that a model without inputs can know."""

import functools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch

from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.grouping.slices import Slice
from calsweep.read.keys import Keys
from calsweep.tally.means import Means

_MOST_RESAMPLED = 256  # the commonest classes; rarer ones move no metric here


class Shares:
    def __init__(self, sample: Sample, labels: npt.NDArray[np.integer]) -> None:
        self._sample = sample
        coded = pa.array(labels).dictionary_encode()
        self._codes = coded.indices.to_numpy()
        weights = np.bincount(self._codes, sample.host_weights)
        self._order = np.lexsort((coded.dictionary.to_numpy(), -weights))
        self.observed: Floats = weights[self._order] / weights.sum()  # the commonest first

    @functools.cached_property
    def replicates(self) -> Floats:
        """[R, the first few classes]."""
        kept = min(len(self._order), _MOST_RESAMPLED, self._sample.bootstrap.most_cells - 1)
        places = (np.minimum(np.argsort(self._order), kept) / kept).take(self._codes)
        column = torch.from_numpy(places).to(self._sample.bootstrap.device)
        weights = self._sample.sum([column], np.arange(kept) / kept).resample(slice(1))[0].T
        return np.asarray(weights[:, :kept] / weights.sum(axis=-1, keepdims=True))


class Frequencies:
    """Those of one slice, which all its calibrators share."""

    def __init__(self, sample: Sample, keys: Keys, where: Slice) -> None:
        self.sample, self._keys, self._members = sample, keys, where.members

    @functools.cached_property
    def scored(self) -> Shares:
        """Of the classes that Brier scores: for a confidence, being right and being wrong."""
        return Shares(self.sample, self._keys.label[self._members])

    @functools.cached_property
    def true(self) -> Shares:
        truth = self._keys.truth
        return self.scored if truth is None else Shares(self.sample, truth[self._members])


class Labels(NamedTuple):
    means: Means
    frequencies: Frequencies

    @property
    def sample(self) -> Sample:
        return self.means.sample
