"""Which columns hold the predictions, and of what kind they are."""

import re
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from calsweep import limits
from calsweep.config.schema import Config, Content
from calsweep.errors import InputError, listing, suggestion
from calsweep.read import class_columns, types
from calsweep.read.coded import text_of
from calsweep.read.source import Source

Role = Literal["logits", "probs", "confidence"]


@dataclass(frozen=True)
class Layout:
    role: Role
    columns: list[str]
    is_vector: bool
    classes: int | None  # None where rows may differ in length
    positive: bool  # c is P(class 1), not the top class's probability
    class_names: list[str] | None  # the labels that the columns are named after, if any
    content: Content = "confidence"

    @classmethod
    def without_predictions(cls, content: Content) -> "Layout":
        """Scored as a confidence that never varies, of which no figure is reported."""
        return cls("confidence", [], False, 2, True, None, content)

    @property
    def has_confidence(self) -> bool:
        return self.content == "confidence"

    @property
    def chosen(self) -> Role | None:
        return self.role if self.has_confidence else None

    @property
    def kind(self) -> str:
        is_binary = not self.is_vector and self.role != "confidence"
        return f"binary_{self.role}" if is_binary else self.chosen or self.content

    @property
    def target(self) -> str:
        return "positive" if self.positive and self.role != "confidence" else "top"


def require_column(source: Source, column: str, key: str) -> pa.DataType:
    """The type of a column that the setting `key` names."""
    if column not in source.names:
        raise InputError(
            f"{source.name}: there is no column {column!r}.{suggestion(column, source.names)} "
            f"The columns are {listing(source.names)}. Set {key} to one of them."
        )
    return source.type_of(column)


def optional_column(source: Source, config: Config, key: str) -> str | None:
    """The column that data.<key> names. By default it has the key's name, and may be absent."""
    if f"data.{key}" not in config.changed:
        return key if key in source.names else None
    if (column := getattr(config.data, key)) is not None:
        require_column(source, column, f"data.{key}")
    return None if column is None else str(column)


def find_layout(source: Source, config: Config) -> Layout:
    if (found := _choose_predictions(source, config)) is None:
        return Layout.without_predictions(_content_without_predictions(source, config))
    role, columns = found
    class_names = class_columns.class_names(columns)
    wanted = [text_of(label) for label in config.data.classes or []]
    if class_names and sorted(wanted) == sorted(class_names):
        columns, class_names = [columns[class_names.index(name)] for name in wanted], wanted

    kinds = [require_column(source, column, f"data.{role}") for column in columns]
    takes_vector = len(columns) == 1 and role != "confidence"
    for column, kind in zip(columns, kinds, strict=True):
        element = kind.value_type if takes_vector and types.is_vector(kind) else kind
        is_blank = role == "confidence" and kind == pa.null()  # as when every row abstains
        if not (types.is_number(element) or is_blank):
            raise InputError(
                f"{source.name}: column {column!r} is {kind}, but data.{role} needs a number"
                f"{' or a flat list of numbers' if takes_vector else ''} in each row. Convert it, "
                "or name another column."
            )
    is_list = types.is_vector(kinds[0])
    is_vector = is_list or len(columns) > 1
    classes = types.width(kinds[0]) if is_list else max(2, len(columns))
    target = config.data.target
    positive = target == "positive" or role == "confidence" or (target == "auto" and not is_vector)
    layout = Layout(role, columns, is_vector, classes, positive, class_names)
    _check_settings(layout, source, config)
    if classes is not None:
        check_classes(classes, layout, source, config)
    return layout


def check_classes(classes: int, layout: Layout, source: Source, config: Config) -> None:
    """Check the number of classes, which for a plain list is known only once it has been read."""
    where = f"{source.name}, column {layout.columns[0]!r}"
    limits.enforce(classes, limits.CLASSES, f"{where}: classes", "Keep the classes that matter.")
    if classes < 2:
        raise InputError(
            f"{where}: rows need two classes or more. Give a binary score as a plain number, "
            "not as a list of one."
        )
    if layout.positive and classes != 2:
        raise InputError(
            f"{where}: data.target=positive needs 2 classes, not {classes:,}. Use data.target=top."
        )
    named = config.data.classes
    if named and layout.role != "confidence" and len(named) != classes:
        raise InputError(
            f"{where}: there are {classes:,} classes, but data.classes lists {len(named):,}. "
            "List one label a class, in order."
        )


def _content_without_predictions(source: Source, config: Config) -> Content:
    data = config.data
    is_named = data.correct in source.names or data.prediction or "data.correct" in config.changed
    return "outcome" if is_named or config.needs == "outcome" else "nothing"


def _choose_predictions(source: Source, config: Config) -> tuple[Role, list[str]] | None:
    data = config.data
    named: dict[Role, list[str] | None] = {
        "logits": data.logits,
        "probs": data.probs,
        "confidence": [data.confidence] if data.confidence else None,
    }
    columns = {
        role: class_columns.expand(names, source, f"data.{role}")
        for role, names in named.items()
        if names
    }
    changed = [role for role in columns if f"data.{role}" in config.changed]
    given = [role for role in columns if f"data.{role}" in config.given]
    present = [role for role in given or columns if columns[role][0] in source.names]
    roles = changed or (given if len(given) == 1 else present)
    if len(roles) == 1:
        return roles[0], columns[roles[0]]
    if roles:
        choices = " or ".join(f"data.{role}={(named[role] or [])[0]}" for role in roles)
        raise InputError(
            f"{source.name}: there is more than one prediction column. Choose with only one of "
            f"{choices}."
        )
    if config.needs != "confidence" and not (data.scale or data.normalize or data.classes):
        return None
    numbered = [found[1] for name in source.names if (found := re.fullmatch(r"(.*\D)\d+", name))]
    example = f", as in 'data.logits={numbered[0]}*'" if len(numbered) > 1 else ""
    raise InputError(
        f"{source.name}: there is no column 'logits', 'probs' or 'confidence'. The columns are "
        f"{listing(source.names)}. Name the predictions with data.logits, data.probs or "
        f"data.confidence{example}."
    )


def _check_settings(layout: Layout, source: Source, config: Config) -> None:
    data, is_confidence = config.data, layout.role == "confidence"
    misfits = {
        "data.normalize": data.normalize and layout.kind != "probs",
        "data.scale": data.scale and layout.kind not in ("confidence", "binary_probs"),
        "data.prediction": data.prediction and not is_confidence,
        "data.pass_mark": data.pass_mark is not None and (data.prediction or not is_confidence),
        "data.classes": data.classes and is_confidence,
        "data.target=positive": data.target == "positive" and is_confidence,
    }
    for setting, misfit in misfits.items():
        if misfit:
            raise InputError(
                f"{source.name}: {setting} does not apply to column {layout.columns[0]!r}, which "
                f"is read as {layout.kind.replace('_', ' ')}. Leave the setting out."
            )
