"""Which columns may tell models apart."""

import pytest

from calsweep import InputError
from helpers import evaluate, overconfident, stated

LOGITS, LABELS = overconfident(2000)
ROWS = {"logits": LOGITS, "label": LABELS}


@pytest.mark.parametrize("truth", ["correct", "label"])
def test_the_truth_cannot_tell_models_apart(truth):
    with pytest.raises(InputError, match=f"data.by.*{truth}"):
        evaluate(f"data.by={truth}", **(ROWS if truth == "label" else stated(2000)))
