"""What to say of a row that a batch turned out to have bad."""

import numpy as np
from torch import Tensor

from calsweep.errors import MEND_OR_DROP, InputError
from calsweep.read.forms import InputKind
from calsweep.read.keys import Keys
from calsweep.read.labels import label_columns
from calsweep.read.screen import bad_row
from calsweep.read.source import Source


class Faults:
    """Rows are given by their index in the keys."""

    def __init__(self, source: Source, form: InputKind, keys: Keys) -> None:
        self._source, self._form, self._keys = source, form, keys
        self._counts_from_0: dict[int, bool] = {}

    def refuse_labels_from_one(self, index: int) -> None:
        """For a label just beyond its row's classes. Dropping such rows would lose a model's last
        class and misread all its others, so this is refused under `drop` too."""
        keys, model = self._keys, int(self._keys.model[index])
        if self._counts_from_0.get(model):
            return
        labels = keys.label[keys.model == model]
        self._counts_from_0[model] = bool((labels == 0).any())
        if not self._counts_from_0[model]:
            last = int(keys.label[index])
            listed = ",".join(map(str, np.arange(1, last + 1))) if last <= 12 else f"1,2,...,{last}"
            raise self._bad_label(
                index,
                f"the labels run 1..{last}, but classes are numbered 0..{last - 1}. Subtract 1 "
                f"from them, or set 'data.classes=[{listed}]'.",
            )

    def describe(self, index: int, values: Tensor, classes: int) -> InputError:
        """`values` are the row's as they were stored, and `classes` is how many it has."""
        label, layout = int(self._keys.label[index]), self._form.layout
        if classes and not 0 <= label < classes:
            return self._bad_label(
                index,
                f"the label {label} is outside 0..{classes - 1}, as the row has {classes} classes. "
                f"If labels are numbered otherwise, list them in data.classes; if {label} marks "
                f"rows to skip, set data.ignore_label={label}; or use data.invalid=drop.",
            )
        values = (values[:classes] if values.ndim else values).cpu()
        if not classes:
            complaint = f"the prediction is null or empty. {MEND_OR_DROP}"
        elif layout.positive and classes != 2:
            complaint = f"data.target=positive needs 2 classes, not {classes}. Use data.target=top."
        else:
            complaint = self._form.explain(values)
        at_fault = (
            int((values.isnan() | values.isposinf()).int().argmax())
            if len(layout.columns) > 1
            else 0
        )
        return bad_row(
            self._source, layout.columns[at_fault], int(self._keys.row[index]), complaint
        )

    def _bad_label(self, index: int, complaint: str) -> InputError:
        column = next(iter(label_columns(self._form.layout, self._form.data).values()))
        return bad_row(self._source, column, int(self._keys.row[index]), complaint)
