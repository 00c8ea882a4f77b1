from calsweep.io.results.layout import Cell, TextTable, lines_of, pivot


def plain(table):
    return [line.plain for line in lines_of(table)]


def test_columns_are_aligned_and_rows_that_are_left_out_are_counted():
    rows = [["模型", Cell("0.1", interval=" [0, 1]"), "x"], 1200, ["b", "", "y"]]
    assert plain(TextTable("ece", ["m", "value", "note"], rows)) == [
        "ece",
        "m     value       note",
        "模型  0.1 [0, 1]  x",
        "(1,200 more)",
        "b                 y",
    ]


def test_one_long_name_widens_only_its_own_row():
    names = ["law", "x" * 300, "art", "maths"]
    lines = plain(pivot("ece", ["slice"], {(name,): {"value": "0.1"} for name in names}))
    assert sorted(map(len, lines))[-2:] == [len("slice  value"), 305]


def test_users_text_stays_text_in_every_part():
    name = "[red]:smile:\x1b[2J\n"
    lines = plain(TextTable(name, [name], [[name], [Cell(name, "fail")], [Cell("", remark=name)]]))
    assert lines == [r"[red]:smile:\x1b[2J\n"] * 5
