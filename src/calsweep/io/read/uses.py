"""Which columns a job may use, and as what. This guides the parsing of untyped files."""

import fnmatch
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from calsweep.core.errors import InputError, listing
from calsweep.core.needs import Use
from calsweep.core.settings import SOURCE_ROW, USUAL_IDS, Config, column_of_members, flag_columns

NUMERIC = "prediction", "number"
PREDICTIONS = "prediction", "tokens", "logprobs", "answers"
_OF_THE_MODEL = *PREDICTIONS, "text"  # which is the use of its answers
# A cell with a word, unless it is an object, or what numpy or torch print for a number.
_PROSE = re.compile(r"""(?!\s*(\{["']|[\w.]+\(|[+-]?inf\w*\s*$)).*?[^\W\d_]{2}""", re.DOTALL | re.I)


@dataclass(frozen=True)
class ColumnUses:
    uses: dict[str, Use]  # by column, or for predictions by pattern too
    scale: list[float] | None
    drops: bool
    keeps_the_rest: bool = False
    one_hot: str | None = None  # the label column, if a vector in it is read as one-hot
    outcome: str = "correct"
    flags: str | None = None  # the column, or the pattern, of data.multilabel's labels
    only: str | None = None  # what a file's only column is, if it has no name of its own
    id: str = "id"  # the column that the keys of JSON become
    is_joined: bool = False  # whether a row's place may matter, so that an empty one is not skipped
    confidence: str | None = None  # the one column of predictions that may hold replies
    has_pattern: bool = False  # whether it does so in any case
    is_judged: bool = False  # whether a file of labels must agree on the predictions that it has
    has_members: bool = False  # whether predictions have an axis of members first
    ranged: Collection[str] = ()  # the columns of slice_bins, which hold numbers or times

    @classmethod
    def by(cls, config: Config, *, and_the_rest: bool = False) -> Self:
        """Collect the columns that the settings name. `and_the_rest` passes all others on."""
        data, split = config.data, config.split
        roles = {
            "logits": data.logits,
            "probs": data.probs,
            "confidence": [data.confidence] if data.confidence else None,
            "logprob": [data.logprob] if data.logprob else None,
            "uncertainty": [data.uncertainty] if data.uncertainty else None,
            "mean": [*data.mean, str(data.std)] if data.mean else None,
            "quantiles": data.quantiles,
            "samples": data.samples,
        }
        chosen = [role for role in roles if f"data.{role}" in config.origins.given and roles[role]]
        sliced = (column for crossed in config.slices for column in crossed)
        names = data.label, data.correct, data.judge, data.ood, split.column, split.fold_column
        flags: list[str] = []
        ids: dict[str, Use] = {}
        if not and_the_rest:  # columns that are only passed on must keep their names and their text
            flags = flag_columns(config)
            may_need_ids = config.origins.finds_id or data.labels_path
            ids = dict.fromkeys(USUAL_IDS if may_need_ids else (), "id")
            if data.judge and data.labels_path:
                ids[SOURCE_ROW] = "id"
        predictions = [name for role in chosen or roles for name in roles[role] or []]
        by_use: dict[Use, Sequence[str | None]] = {
            "group": [*sliced, *data.by, column_of_members(config)],
            "name": [*names, *(data.id or []), *flags],
            "text": [data.label, data.prediction] if data.prediction or data.answers else [],
            "number": [data.weight, *config.slice_bins],
            "prediction": predictions,
            "token": [data.label] if data.top_logprobs and not data.classes else [],
            "tokens": [data.top_logprobs],
            "logprobs": [data.token_logprobs],
            "answers": [data.answers],
        }
        if data.has_forecasts:
            levels = data.levels if isinstance(data.levels, str) else None
            by_use["number"] = [*by_use["number"], data.label, levels]
        if data.multilabel:
            by_use["prediction"] = [*by_use["prediction"], data.label]
        if data.top_logprobs or data.token_logprobs or data.answers:
            del by_use["prediction"]
        uses = {name: use for use, names in by_use.items() for name in names if name}
        uses = {**ids, **config.needs.uses, **uses}
        may_be_prose = data.confidence in by_use.get("prediction", ())
        return cls(
            uses,
            scale=data.scale,
            drops=data.invalid == "drop",
            keeps_the_rest=and_the_rest,
            one_hot=None if data.classes or data.multilabel or data.has_forecasts else data.label,
            outcome=data.correct,
            flags=data.label if data.multilabel else None,
            only=predictions[0] if len(predictions) == 1 else None,
            id=data.id[0] if data.id and len(data.id) == 1 else "id",
            is_joined=bool(data.labels_path),
            confidence=data.confidence if may_be_prose else None,
            has_pattern=data.confidence_pattern is not None,
            is_judged=bool(data.judge),
            has_members=data.members is True,
            ranged=tuple(config.slice_bins),
        )

    def of_labels(self, truth: str, stored_as: str, key: str | None) -> Self:
        """Adapt them to a file with no predictions, whose column `stored_as` is the `truth`."""
        kept = {n: use for n, use in self.uses.items() if n != truth and use not in _OF_THE_MODEL}
        if self.is_judged:
            kept |= {name: "other" for name, use in self.uses.items() if use == "prediction"}
        return replace(
            self,
            uses=kept | {stored_as: self.uses[truth]},
            scale=None,
            one_hot=stored_as if self.one_hot == truth else self.one_hot,
            flags=self.flags and stored_as,
            only=stored_as,
            id=key or self.id,
            confidence=None,
            has_members=False,
        )

    def with_others(self, columns: Collection[str]) -> Self:
        """Add columns to be read as they are, unless they have a use."""
        more: dict[str, Use] = {name: "other" for name in columns if not self.use_of(name)}
        return replace(self, uses=self.uses | more)

    def name_of_only_column(self, file: str) -> str:
        """Name a column that has none: as its file, unless the settings want another name.

        So `data.logits=step_1` serves for step_2.npy too, and val_logits.npy holds `logits`.
        """
        stem = re.sub(r"(\.[A-Za-z]\w*){1,2}$", "", file)
        if stem in self.uses:
            return stem
        named = {w for w in re.split(r"[\W_]+", stem.lower()) if self.uses.get(w) == "prediction"}
        return self.only or (named.pop() if len(named) == 1 else stem)

    def use_of(self, column: str) -> Use | None:
        if column in self.uses:
            return self.uses[column]
        if any(fnmatch.fnmatchcase(column, pattern) for pattern in self._patterns):
            return "prediction"
        return "other" if self.keeps_the_rest else None

    def scored_among(self, columns: Collection[str]) -> list[str]:
        """Pick the columns that hold predictions, or else the one of outcomes."""
        predictions = [name for name in columns if self.use_of(name) in PREDICTIONS]
        return predictions or [name for name in (self.outcome,) if name in columns]

    def is_prose(self, cells: Sequence[str]) -> bool:
        """Whether some filled cells of the confidence are mostly replies, and not numbers."""
        return self.has_pattern or 2 * sum(bool(_PROSE.match(cell)) for cell in cells) > len(cells)

    def has_members_in(self, column: str) -> bool:
        return (
            self.has_members and self.use_of(column) == "prediction" and not self.has_flags(column)
        )

    def has_flags(self, column: str) -> bool:
        pattern = self.flags
        return bool(pattern and (column == pattern or fnmatch.fnmatchcase(column, pattern)))

    def has_paths_into(self, column: str) -> bool:
        return any(name.startswith(f"{column}.") for name in self._paths)

    @functools.cached_property
    def _paths(self) -> list[str]:
        return [name for name in self.uses if "." in name]

    @property
    def matches_fields(self) -> bool:
        return any("." in pattern for pattern in self._patterns)

    def names_for(self, headers: Sequence[str], where: object) -> list[str]:
        """Give headers the names that the settings use, whatever their spaces and letter case."""
        names = [header.strip() or f"column_{index}" for index, header in enumerate(headers, 1)]
        for used in [name for name in self.uses if name not in names]:
            alike = [index for index, name in enumerate(names) if self._is_alike(name, used)]
            if used in self._patterns:
                for index in alike:
                    names[index] = _with_prefix_of(used, _folded(names[index]))
            elif len(alike) > 1:
                rivals = listing(names[index] for index in alike)
                raise InputError(f"{where}: {rivals} could each be {used!r}. Rename all but one.")
            elif alike:
                names[alike[0]] = used
        return names

    def matches(self, headers: Sequence[str]) -> int:
        """Count the used columns that these headers match."""
        spelled = set(map(_folded, headers))
        return sum(
            _folded(used) in spelled
            or _folded(used.partition(".")[0]) in spelled
            or (used in self._patterns and bool(fnmatch.filter(spelled, _folded(used))))
            for used in self.uses
        )

    @functools.cached_property
    def _patterns(self) -> list[str]:
        predictions = (name for name, use in self.uses.items() if use == "prediction")
        return [name for name in predictions if re.search(r"[*?[]", name)]

    def _is_alike(self, name: str, used: str) -> bool:
        if name in self.uses or fnmatch.fnmatchcase(name, used):
            return False
        if used in self._patterns:
            return fnmatch.fnmatchcase(_folded(name), _folded(used))
        return _folded(name) == _folded(used)


def _folded(name: str) -> str:
    return re.sub(r"\s+", "_", name.lstrip("# ").strip()).lower()


def _with_prefix_of(pattern: str, name: str) -> str:
    prefix = re.split(r"[*?[]", pattern)[0]
    return prefix + name[len(prefix) :]
