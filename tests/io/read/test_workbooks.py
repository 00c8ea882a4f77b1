"""Workbooks as people save them give the tables of a clean Parquet file."""

import datetime
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from calsweep import InputError
from helpers import assert_same, stated
from ranks import on_ranks

COLUMNS = stated(120)
COLUMNS |= {"confidence": COLUMNS["confidence"].round(2), "topic": ["law"] * 50 + ["art"] * 70}
HEADER = list(COLUMNS)
ROWS = [[float(c), bool(right), topic] for c, right, topic in zip(*COLUMNS.values(), strict=True)]
SETTINGS = "slices=topic", "bootstrap.resamples=100"


def workbook(sheets, finish=lambda book, sheet: None):
    with xlsxwriter.Workbook("a.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, cells in enumerate(rows):
                sheet.write_row(number, 0, cells)
        finish(book, sheet)
    return "a.xlsx"


@pytest.fixture
def clean(write, run):
    return run(write(**COLUMNS), *SETTINGS)


HABITS = {
    "plain": [HEADER, *ROWS],
    "a title above": [["Results of March, by topic"], [], HEADER, *ROWS],
    "empty rows": [[], HEADER, [], *ROWS[:9], [], [], *ROWS[9:], [" "]],
    "a margin": [[None, None, *cells] for cells in (HEADER, *ROWS)],
    "numbers as text": [HEADER, *([str(c), str(int(right)), t] for c, right, t in ROWS)],
    "some as text": [HEADER, *([f" {c} " if right else c, right, t] for c, right, t in ROWS)],
    "percent as text": [HEADER, *([f"{c:.0%}", *rest] for c, *rest in ROWS)],
    "titled headers": [[" Confidence", "CORRECT ", "Topic"], *ROWS],
    "notes beside": [HEADER, [*ROWS[0], None, 'ask, "why"\nlater'], *ROWS[1:]],
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_sheet_as_people_keep_it(habit, clean, run):
    assert_same(run(workbook({"Sheet1": HABITS[habit]}), *SETTINGS), clean)


def test_formulas_and_merged_cells_give_what_they_show(clean, run):
    def finish(book, sheet):
        sheet.write_formula(1, 0, f"={ROWS[0][0]}*1", None, ROWS[0][0])
        sheet.merge_range(1, 2, 50, 2, "law", book.add_format())

    assert_same(run(workbook({"data": [HEADER, *ROWS]}, finish), *SETTINGS), clean)


def test_the_one_sheet_with_the_columns_is_taken_also_on_ranks(clean):
    path = workbook({"About": [["Scored in March"]], "Empty": [], "Data": [HEADER, *ROWS]})
    assert_same(on_ranks(2, path, *SETTINGS)[1], clean, 1e-9)


def test_several_sheets_that_could_be_meant_are_refused(run):
    path = workbook({"About": [["Scored"]], "old": [HEADER, *ROWS], "new": [HEADER[:2], [1, 1]]})
    with pytest.raises(InputError, match="its sheets 'old', 'new' could each be meant"):
        run(path, *SETTINGS)


def test_a_row_of_totals_is_refused(run):
    with pytest.raises(InputError, match="row 120"):
        run(workbook({"data": [HEADER, *ROWS, ["Total", 88]]}))


def test_a_hidden_sheet_is_never_meant(clean, run):
    sheets = {"data": [HEADER, *ROWS], "old": [HEADER, *ROWS[:9]]}
    assert_same(run(workbook(sheets, lambda _, last: last.hide()), *SETTINGS), clean)


def test_a_header_that_is_merged_over_two_rows(clean, run):
    def finish(book, sheet):
        for place, title in enumerate(HEADER):
            sheet.merge_range(0, place, 1, place, title, book.add_format())

    assert_same(run(workbook({"data": [[], [], *ROWS]}, finish), *SETTINGS), clean)


def test_formulas_that_were_never_calculated_are_refused(run):
    with pytest.raises(InputError, match="never been calculated"):
        run(workbook({"data": [HEADER, *([c, "=1=1", topic] for c, _, topic in ROWS)]}))


def test_a_row_of_errors_is_not_an_empty_one(run):
    def finish(_, sheet):
        for place in range(len(HEADER)):
            sheet.write_formula(5, place, "=1/0", None, "#DIV/0!")

    with pytest.raises(InputError, match=r"row 4 .*null"):
        run(workbook({"data": [HEADER, *ROWS]}, finish))


@pytest.mark.parametrize(("number", "shown"), [(1e12, "[h]:mm"), (-1e15, "yyyy-mm-dd")])
def test_a_date_beyond_the_calendar_is_refused(number, shown, run):
    def finish(book, sheet):
        sheet.write_number(1, 5, number, book.add_format({"num_format": shown}))

    with pytest.raises(InputError, match="in the format of a date"):
        run(workbook({"data": [HEADER, *ROWS]}, finish))


def test_times_at_midnight_are_the_same_ids_as_in_text(clean, run):
    times = [datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=12 * n) for n in range(120)]
    rows = pl.DataFrame(COLUMNS).with_columns(id=pl.Series(times))
    rows.select("id", "confidence").to_pandas().to_csv("said.csv", index=False)
    rows.drop("confidence").reverse().write_excel("gold.xlsx")
    assert_same(run("said.csv", "data.labels_path=gold.xlsx", *SETTINGS), clean)


def test_beside_other_shards_a_summary_is_left_out_and_more_rows_are_refused(write, run, clean):
    write("folder/a.parquet", **COLUMNS)
    Path(workbook({"one": [["ece"], [0.1]], "two": [["n"], [9]]})).rename("folder/b.xlsx")
    assert_same(run("folder", *SETTINGS), clean)
    Path(workbook({"data": [HEADER, *ROWS]})).replace("folder/b.xlsx")
    with pytest.raises(InputError, match=r"b\.xlsx looks like a shard"):
        run("folder", *SETTINGS)
