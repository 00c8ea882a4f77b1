"""No file of the user's is lost, and no result outlives what it was computed from."""

import base64
import os
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow.parquet import encryption

import calsweep
from calsweep import InputError
from calsweep.core import machine
from calsweep.io.storage import location
from helpers import as_table, overconfident, stated, value

GATE = "gate.epsilon=0.1"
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


def test_a_job_of_an_earlier_revision_is_done_again(preds, command, monkeypatch):
    with monkeypatch.context() as patch:
        earlier = machine.versions() | {machine.REVISION_KEY: "1"}
        patch.setattr(machine, "versions", lambda: earlier)
        command("run", preds, "-o", "out")
    assert "1 job done" in command("run", preds, "-o", "out")[1]
    assert "1 skipped" in command("run", preds, "-o", "out")[1]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_change_that_keeps_the_size_and_the_time(is_large, command, monkeypatch):
    if is_large:
        monkeypatch.setattr(location, "_SMALL_BYTES", 1000)
        monkeypatch.setattr(location, "_END_BYTES", 100)
    for middle, status in ("0.9,1\n", 0), ("0.9,0\n", 3):
        ends = ("0.9,1\n" * 4 + "0.9,0\n") * 100
        Path("a.csv").write_text(f"confidence,correct\n{ends}{middle * 1000}{ends}")
        os.utime("a.csv", (10**9, 10**9))
        assert command("run", "a.csv", "-o", "out", GATE, "calibrators=none")[0] == status


def test_no_pass_stands_after_a_rerun_that_failed(write, command):
    words = "run", write(**stated(2000)), "-o", "out", GATE
    assert (command(*words)[0], command("report", "out")[0]) == (0, 0)
    write(**stated(2000) | {"confidence": [2.0] * 2000})
    assert command(*words)[0] == 2
    assert calsweep.leaderboard("out").select("rank", "verdict").rows() == [(None, "inconclusive")]
    assert not Path("out/report.html").exists()


@pytest.mark.parametrize("name", ["writer", "apply"])
def test_damage_to_a_file_that_calsweep_wrote_is_noticed(name, run, command):
    logits, labels = map(torch.as_tensor, overconfident(20_000, 10))
    with calsweep.Writer("writer.parquet") as writer:
        writer.write(logits, labels)
    command("apply", str(run("writer.parquet").path), "writer.parquet", "-o", "apply.parquet")
    with open(f"{name}.parquet", "r+b") as file:
        sizes = pq.read_metadata(file).row_group(0).to_dict()["columns"]
        largest = max(sizes, key=lambda column: column["total_compressed_size"])
        file.seek(largest["data_page_offset"] + 20_000)
        file.write(bytes(4096))
    with pytest.raises(InputError, match="checksum"):
        run(f"{name}.parquet")


def test_a_mistyped_option_does_not_print_a_secret(command, capsys):
    with pytest.raises(SystemExit):
        command("run", "a.parquet", "--outt=s3://id:hunter2@bucket/out")
    err = capsys.readouterr().err
    assert ("--outt" in err, "hunter2" in err) == (True, False)


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, _):
        return base64.b64encode(key)


def test_an_encrypted_column(run):
    table = as_table(stated(100) | {"patient": np.arange(100).astype(str)})
    settings = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["patient"]}, plaintext_footer=True, double_wrapping=False
    )
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    keys = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(table, "secret.parquet", encryption_properties=keys)
    with pytest.raises(InputError, match="columns are encrypted"):
        run("secret.parquet")
    pq.write_table(
        pq.read_table("secret.parquet", columns=["confidence", "correct"]), "open.parquet"
    )
    assert value(run("open.parquet"), "accuracy") == pl.from_arrow(table)["correct"].mean()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_pipe_is_not_replaced_and_a_link_is_followed(name, preds, command):
    calsweep.run(preds, "out")
    os.mkfifo("pipe")
    status, _, err = command(*COMMANDS[name], "-o", "pipe", "--force")
    assert (status, "no ordinary file" in err, Path("pipe").is_fifo()) == (2, True, True)
    Path("empty").touch(), Path("link").symlink_to("empty")
    assert command(*COMMANDS[name], "-o", "link")[0] == 0
    assert (Path("link").is_symlink(), Path("empty").stat().st_size > 0) == (True, True)
