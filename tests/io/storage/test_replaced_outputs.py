"""A command's output replaces no file of the user's."""

import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import calsweep
from calsweep.io.read.formats import PACKED, READ, REFUSED
from calsweep.io.storage.table_file import OTHER_FORMATS

COMMANDS = {
    "apply": ["apply", "out", "preds.parquet"],
    "audit": ["audit", "preds.parquet"],
    "report": ["report", "out", "--format", "markdown"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_only_a_commands_own_unchanged_output_is_replaced(name, preds, command):
    calsweep.run(preds, "out")
    words, target = COMMANDS[name], Path("made.md" if name == "report" else "made.parquet")
    source = Path(preds).read_bytes()
    assert (command(*words, "-o", preds)[0], Path(preds).read_bytes()) == (2, source)
    assert [command(*words, "-o", str(target))[0] for _ in range(2)] == [0, 0]
    if name == "report":
        target.write_text(f"Signed off.\n{target.read_text()}")
    else:  # with the metadata that the command wrote
        pq.write_table((table := pq.read_table(target)).slice(1, len(table)), target)
    edited = target.read_bytes()
    status, _, err = command(*words, "-o", str(target))
    assert (status, "--force" in err, target.read_bytes()) == (2, True, edited)
    assert command(*words, "-o", str(target), "--force")[0] == 0
    assert target.read_bytes() != edited


@pytest.mark.parametrize("name", COMMANDS)
def test_a_pipe_is_not_replaced_and_a_link_is_followed(name, preds, command):
    calsweep.run(preds, "out")
    os.mkfifo("pipe")
    status, _, err = command(*COMMANDS[name], "-o", "pipe", "--force")
    assert (status, "no ordinary file" in err, Path("pipe").is_fifo()) == (2, True, True)
    Path("empty").touch(), Path("link").symlink_to("empty")
    assert command(*COMMANDS[name], "-o", "link")[0] == 0
    assert (Path("link").is_symlink(), Path("empty").stat().st_size > 0) == (True, True)


def test_parquet_is_written_under_no_name_that_is_read_as_something_else():
    assert {*READ, *REFUSED, *PACKED} <= set(OTHER_FORMATS)
