"""Agents that answer the same items, such as judges or tools, as one further model."""

import numpy as np

from calsweep.core.settings import Config
from calsweep.io.read.columns import Groups
from calsweep.io.results.tables import JobTables
from calsweep.studies.study import Column

AGENT = Column("agent", "the judge or the tool that gave each row")


def panels_of(models: Groups, config: Config, tables: JobTables) -> list[tuple[list[int], int]]:
    """Group agents by the other columns of data.by. Each such panel gets the number of a further
    model, whose agent is null."""
    agent, places = config.study_columns["data.agent"], np.arange(models.size, dtype=np.int32)
    others = [
        values for name, values in zip(config.data.by, models.values, strict=True) if name != agent
    ]
    codes = Groups(others).codes if others else places * 0
    panels = (places[codes == code].tolist() for code in np.unique(codes))
    return [(members, tables.add_model(members[0], without=agent)) for members in panels]
