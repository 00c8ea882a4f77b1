"""No calibrator is served where it does not belong."""

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from helpers import overconfident, stated

LOGITS, LABELS = overconfident(2000)
AT = np.arange(2000)


def test_a_fit_at_its_bound_is_not_served(write, command):
    is_fitted = AT < 40
    label = np.where(is_fitted, LOGITS.argmax(1), LABELS)
    path = write(logits=LOGITS, label=label, split=np.where(is_fitted, "val", "test"))
    results = calsweep.run(path, "out")
    status, _, err = command("apply", "out", path, "-o", "served.parquet")
    assert (status, "bound" in err) == (2, True)
    with pytest.raises(InputError, match="bound"):
        calsweep.calibrator(results, "temperature")


def test_rows_with_no_answer_are_applied_as_null(write, command):
    columns = stated(200) | {"unanswered": AT[:200] == 3}
    columns["confidence"][3] = np.nan
    calsweep.run(path := write(**columns), "out")
    assert command("apply", "out", path, "-o", "served.parquet")[0] == 0
    assert pl.read_parquet("served.parquet")["confidence"].is_null().arg_true().to_list() == [3]
