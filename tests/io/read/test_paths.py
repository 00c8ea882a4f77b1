from pathlib import Path

import pytest

from calsweep.io.read.paths import Match, matching, typed_texts


@pytest.fixture(autouse=True)
def _files(tmp_path):
    names = [
        "step_10.parquet",
        "step_2.parquet",
        "_SUCCESS",
        ".hidden",
        "a/a.parquet",
        "a/b/c.parquet",
        "r[1]/x.parquet",
        "{x}*.parquet",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (
            "step_{step}.parquet",
            [("step_2.parquet", {"step": "2"}), ("step_10.parquet", {"step": "10"})],
        ),
        ("./step_?.parquet", [("./step_2.parquet", {})]),
        ("step_[!2]*", [("step_10.parquet", {})]),
        ("{name}/{name}.parquet", [("a/a.parquet", {"name": "a"})]),
        ("a/**/{name}.parquet", [("a/a.parquet", {"name": "a"}), ("a/b/c.parquet", {"name": "c"})]),
        ("a/*/", [("a/b/", {})]),
        ("*/**/", [("a/", {}), ("a/b/", {}), ("r[1]/", {})]),
        ("r[1]/{name}.parquet", [("r[1]/x.parquet", {"name": "x"})]),
        ("{x}*.parquet", [("{x}*.parquet", {})]),
        ("*S*", []),
        ("nowhere/*", []),
    ],
)
def test_matching(typed, expected):
    assert matching(typed) == [Match(*each) for each in expected]


def test_broken_links_match_so_that_their_jobs_fail():
    Path("a/gone.parquet").symlink_to("nowhere")
    Path("a/loop.parquet").symlink_to("loop.parquet")
    assert [match.path for match in matching("a/????.parquet")] == [
        "a/gone.parquet",
        "a/loop.parquet",
    ]
    assert matching("*/gone.parquet") == [Match("a/gone.parquet", {})]


def test_absolute_patterns_and_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    expected = [Match(f"{Path.cwd()}/a/a.parquet", {"name": "a"})]
    assert (
        matching(f"{Path.cwd()}/a/{{name}}.parquet") == matching("~/a/{name}.parquet") == expected
    )


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["0100", "-3", None], [100, -3, None]),
        (["1", "1e-3", ".5"], [1.0, 0.001, 0.5]),
        (["1", "final"], ["1", "final"]),
        (["1_000"], ["1_000"]),
        (["nan", "inf"], ["nan", "inf"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["12345678901234567890123"], ["12345678901234567890123"]),
    ],
)
def test_captures_are_numeric_if_they_always_read_as_numbers(texts, expected):
    found = typed_texts(texts).to_pylist()
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))
