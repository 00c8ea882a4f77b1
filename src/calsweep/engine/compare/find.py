"""What compare.baseline names: a source, a capture's value, or a value of data.by."""

import functools
import os
from collections.abc import Sequence

from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.settings import Config
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.columns import text_of
from calsweep.io.read.formats import READ, suffix_of
from calsweep.io.read.names import is_same_number, spelling
from calsweep.io.read.paths import Match
from calsweep.stats.plan import Plan

_BY_PATH = " To choose, give the baseline's path, with the other captures in braces."


class Sources:
    """A run's sources, among which a job's baseline may be."""

    def __init__(self, matches: Sequence[Match]) -> None:
        self._by_place = {storage.locate(match.path).absolute: match for match in matches}
        self._by_captures = {frozenset(match.captures.items()): match for match in matches}
        self._captured = {pair for match in matches for pair in match.captures.items()}
        self._alike = functools.cache(self._find_alike)

    def baseline_of(self, source: Match, config: Config) -> Match | None:
        """Find a source's baseline; None if it has none, or if that is a model of its own."""
        wanted = config.compare.baseline
        if wanted is None or isinstance(wanted, list):
            return None
        if config.compares_ways():
            return source
        text = text_of(wanted)
        alike = self._alike(text)
        pairs = [pair for pair in alike if pair[1] == text] or alike
        if len(pairs) == 1 and len(dict(alike)) == 1:
            captures = source.captures | dict(pairs)
            if (partner := self._by_captures.get(frozenset(captures.items()))) is None:
                raise InputError(
                    f"{storage.locate(source.path)}: no source with the captures {captures} is "
                    "there to be its baseline. Add one, or narrow PATH."
                )
            return partner
        # A model may have the name of a folder, so beside data.by a source must look like one.
        is_file = text.endswith(".parquet") or (suffix_of(text) in READ and os.path.isfile(text))
        is_source = storage.is_uri(text) or is_file or text.endswith("/") or "{" in text
        if config.data.by and not is_source and storage.locate(text).absolute not in self._by_place:
            return None
        try:
            path = paths.find_one("compare.baseline", text, source)
        except InputError as error:
            if pairs:
                fits = " and ".join(map("=".join, alike))
                raise InputError(f"compare.baseline={text} fits {fits}.{_BY_PATH}") from None
            hint = "" if is_source else _other_ways(text, config.slices)
            raise InputError(f"{error}{hint}") from None
        return self._by_place.get(storage.locate(path).absolute, Match(path, {}, is_outside=True))

    def _find_alike(self, text: str) -> list[tuple[str, str]]:
        """List the captures whose value is this text, or the same number."""
        captured = sorted(self._captured)
        return [pair for pair in captured if pair[1] == text or is_same_number(pair[1], text)]


def _other_ways(value: str, slices: Sequence[Sequence[str]]) -> str:
    if not slices:
        return " If it is a model among the rows, name their column with data.by."
    return (
        " To compare the other slices of a column with one, use "
        f"'compare.reference={{{slices[0][0]}:{value}}}'."
    )


def partners_within(plan: Plan) -> list[int | None]:
    """Find each model's baseline. A value of one column leaves the others as the model has them."""
    names, wanted, by = plan.models.names(), plan.compare.baseline, plan.by
    given = wanted if isinstance(wanted, list) else [wanted]
    values, changes = list(map(text_of, given)), {}
    for column, value in enumerate(given * len(by) if len(given) == 1 else given[: len(by)]):
        in_column = {name[column] for name in names}
        if (text := spelling(text_of(value), in_column)) is not None:
            changes[column] = text
    if len(changes) != len(values) or len(values) not in (1, len(by)):
        present = sorted({text for name in names for text in name if text is not None})
        slices = [slicing.columns for slicing in plan.slicings[1:]]
        hint = "" if changes else suggestion(values[0], present)
        raise InputError(
            f"{plan.source.name}: compare.baseline={wanted} must be a source, or a value of one "
            f"column of data.by={list(by)}, or of each.{hint} The values here are "
            f"{listing(present)}.{_other_ways(values[0], slices) if slices else ''}"
        )
    numbers = {name: number for number, name in enumerate(names)}
    partners = (tuple(changes.get(at, text) for at, text in enumerate(name)) for name in names)
    return [numbers.get(partner) for partner in partners]
