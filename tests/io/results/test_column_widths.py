"""The widths of a printed table."""

from rich.text import Text

from calsweep.io.results.text import table


def test_one_long_name_widens_only_its_own_row():
    names = ["law", "x" * 300, "art", "maths"]
    lines = table("ece", ["slice"], {(name,): {"value": Text("0.1")} for name in names})
    assert sorted(line.cell_len for line in lines)[-2:] == [len("slice  value"), 305]
