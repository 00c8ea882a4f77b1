"""`data.members`: an ensemble's source, in which each row has the mean of its members."""

from calsweep.core.settings import Config
from calsweep.data.members.by_axis import Averaged, ByAxis
from calsweep.data.members.by_row import ByRow
from calsweep.io.read.source import Source

__all__ = ["ByRow", "averaged"]


def averaged(stored: Source, config: Config) -> Source:
    if not config.data.members:
        return stored
    if stored.members:
        return Averaged(stored, config)
    return ByAxis(stored, config) if config.data.members is True else ByRow(stored, config)
