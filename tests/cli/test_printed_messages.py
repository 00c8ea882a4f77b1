"""The command line says a thing once, and prints no secret."""

import re
from pathlib import Path

import numpy as np
import pytest

from helpers import stated


def test_a_message_names_its_file_once(write, command):
    Path("in").mkdir()
    Path("in/cut.parquet").write_bytes(b"PAR1 and no more")
    Path("in/link.parquet").symlink_to("absent")
    Path("in/latin.csv").write_bytes("confidence,correct,é\n0.5,1,é\n0.5,0,é\n".encode("cp1252"))
    write("in/bad.parquet", confidence=[2.0], correct=[1])
    write("in/one.parquet", confidence=[0.5], correct=[1])
    for more in [], ["-m", "binning.bins=5,6"]:
        lines = command("run", "in/*", *more)[2].splitlines()
        assert {len(re.findall(r"in/\w+\.", line)) for line in lines} == {1}
        assert len(lines) >= 4


def test_a_mistyped_option_does_not_print_a_secret(command, capsys):
    with pytest.raises(SystemExit):
        command("run", "a.parquet", "--outt=s3://id:hunter2@bucket/out")
    err = capsys.readouterr().err
    assert ("--outt" in err, "hunter2" in err) == (True, False)


def test_a_warning_is_given_once_in_a_run(write, command):
    for step in range(5):
        write(f"{step}.parquet", **stated(400 + step), question=np.arange(400 + step) // 4)
    assert command("run", "{step}.parquet", "-o", "out")[2].count("data.id is taken") == 1
