"""Columns of ids are found, so rows that repeat do not count twice."""

import numpy as np
import pytest

from calsweep import InputError
from helpers import assert_same, evaluate, stated, warnings_of, width

PLAIN = "calibrators=none"
AT = np.arange(3000)


def questions(name="question_id"):
    once = stated(100)
    return {key: column[AT // 30] for key, column in once.items()} | {name: AT // 30}


@pytest.mark.parametrize("name", ["question_id", "id", "conversation", "patient_id"])
def test_a_column_of_ids_is_found_and_named(name):
    found = evaluate(PLAIN, **questions(name))
    assert_same(found, evaluate(PLAIN, f"data.id={name}", **questions(name)))
    assert f"data.id is taken to be {name!r}" in warnings_of(found)
    independent = evaluate(PLAIN, "data.id=null", **questions(name))
    assert width(independent, "accuracy") < 0.25 * width(found, "accuracy")


@pytest.mark.parametrize(
    "column", [{"task": AT % 5}, {"id": AT}, {"row_group": AT // 30}], ids=",".join
)
def test_what_is_no_unit(column):
    found = evaluate(PLAIN, **stated(3000), **column)
    assert_same(found, evaluate(PLAIN, **stated(3000)))
    assert not warnings_of(found)


def test_of_nested_ids_the_coarsest_and_of_crossed_ones_none():
    nested = questions() | {"document": AT // 90}
    assert_same(evaluate(PLAIN, **nested), evaluate(PLAIN, "data.id=document", **nested))
    crossed = questions() | {"user": AT % 30}
    with pytest.raises(InputError, match=r"as in data\.id=question_id"):
        evaluate(PLAIN, **crossed)
    assert_same(evaluate(PLAIN, "data.id=question_id", **crossed), evaluate(PLAIN, **questions()))


def test_sources_in_another_order_are_paired_by_their_ids(write, run):
    columns = stated(3000) | {"id": AT}
    write("old.parquet", **columns)
    write("new.parquet", **{name: column[::-1] for name, column in columns.items()})
    compared = run("new.parquet", PLAIN, "compare.baseline=old.parquet").comparisons
    (found,) = compared.filter(metric="accuracy").to_dicts()
    assert found["ci_high"] - found["ci_low"] < 0.005
