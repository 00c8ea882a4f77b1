"""Which columns a job may use, and as what. A file without types or an index is parsed by this."""

import fnmatch
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from calsweep import machine
from calsweep.config.schema import Config, Use
from calsweep.errors import InputError, listing


@dataclass(frozen=True)
class ColumnUses:
    cells: dict[str, Use]  # by column, or for predictions by pattern too
    scale: list[float] | None
    drops: bool
    memory_gb: float | str
    keeps_the_rest: bool = False

    @classmethod
    def by(cls, config: Config, *, and_the_rest: bool = False) -> Self:
        data, split = config.data, config.split
        roles = {
            "logits": data.logits,
            "probs": data.probs,
            "confidence": [data.confidence] if data.confidence else None,
        }
        chosen = [role for role in roles if f"data.{role}" in config.given and roles[role]]
        sliced = (column for crossed in config.slices for column in crossed)
        names = data.label, data.correct, split.column, split.fold_column, *sliced, *data.by
        by_cell: dict[Use, Sequence[str | None]] = {
            "name": [*names, *(data.id or [])],
            "text": [data.label, data.prediction] if data.prediction else [],
            "number": [data.weight],
            "prediction": [name for role in chosen or roles for name in roles[role] or []],
        }
        cells = {name: cell for cell, names in by_cell.items() for name in names if name}
        drops = data.invalid == "drop"
        return cls(config.study_uses | cells, data.scale, drops, config.memory_gb, and_the_rest)

    @property
    def room(self) -> int:
        """Bytes for parsed predictions, beyond which a later pass parses them again."""
        if isinstance(self.memory_gb, str):
            return machine.available_memory() // 4
        return int(self.memory_gb * 1e9 / 2)

    def use_of(self, column: str) -> Use | None:
        if column in self.cells:
            return self.cells[column]
        if any(fnmatch.fnmatchcase(column, pattern) for pattern in self._patterns):
            return "prediction"
        return "other" if self.keeps_the_rest else None

    def names_for(self, headers: Sequence[str], where: object) -> list[str]:
        """Headers under the names that the settings use, whatever their spaces and letter case."""
        names = [header.strip() or f"column_{place}" for place, header in enumerate(headers, 1)]
        for wanted in [name for name in self.cells if name not in names]:
            alike = [place for place, name in enumerate(names) if self._is_alike(name, wanted)]
            if wanted in self._patterns:
                for place in alike:
                    names[place] = _with_prefix_of(wanted, _folded(names[place]))
            elif len(alike) > 1:
                found = listing(names[place] for place in alike)
                raise InputError(f"{where}: {found} could each be {wanted!r}. Rename all but one.")
            elif alike:
                names[alike[0]] = wanted
        return names

    def matches(self, headers: Sequence[str]) -> int:
        """How many of the wanted columns these would give."""
        spelled = set(map(_folded, headers))
        return sum(
            _folded(wanted) in spelled
            or (wanted in self._patterns and bool(fnmatch.filter(spelled, _folded(wanted))))
            for wanted in self.cells
        )

    @functools.cached_property
    def _patterns(self) -> list[str]:
        predictions = (name for name, cell in self.cells.items() if cell == "prediction")
        return [name for name in predictions if re.search(r"[*?[]", name)]

    def _is_alike(self, name: str, wanted: str) -> bool:
        if name in self.cells or fnmatch.fnmatchcase(name, wanted):
            return False
        if wanted in self._patterns:
            return fnmatch.fnmatchcase(_folded(name), _folded(wanted))
        return _folded(name) == _folded(wanted)


def _folded(name: str) -> str:
    return re.sub(r"\s+", "_", name.lstrip("# ").strip()).lower()


def _with_prefix_of(pattern: str, name: str) -> str:
    prefix = re.split(r"[*?[]", pattern)[0]
    return prefix + name[len(prefix) :]
