"""Files that change, are damaged or cannot be opened are refused for the right reason."""

import base64
import os

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow.parquet import encryption

import calsweep
from calsweep import InputError
from calsweep.engine import pipeline
from helpers import as_table, overconfident, stated, value


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("unused_rows", [0, 400_000])
def test_a_file_that_changes_while_it_is_read(name, in_place, unused_rows, run, monkeypatch):
    """It keeps its size, its time, and for text its first and last rows."""
    frame = pl.DataFrame({"confidence": [0.25, 0.75] * 30_000, "correct": [0, 1] * 30_000})
    frame = pl.concat(
        [
            frame,
            pl.DataFrame({"confidence": 0.5, "correct": [-100]}).sample(
                unused_rows, with_replacement=True
            ),
        ]
    )

    def save(rows, path):
        plain = {"compression": "none", "use_dictionary": False}
        rows.write_csv(path) if name == "a.csv" else pq.write_table(rows.to_arrow(), path, **plain)
        os.utime(path, (1e9, 1e9))

    def replace_and_fit(*arguments):
        save(
            pl.concat([frame[:20_000], frame[20_000:40_000].reverse(), frame[40_000:]]),
            name if in_place else "other",
        )
        if not in_place:
            os.replace("other", name)
        return fit(*arguments)

    save(frame, name)
    fit = pipeline.fit_calibrators
    monkeypatch.setattr(pipeline, "fit_calibrators", replace_and_fit)
    with pytest.raises(InputError, match="changed while it was read"):
        run(name, "memory_gb=0")


def test_a_valid_file_is_not_called_damaged(preds, run, monkeypatch):
    def refuse(*_, **__):
        raise failure

    monkeypatch.setattr(pq, "ParquetFile", refuse)
    for failure, words in [
        (PermissionError(13, f"Failed to open local file './{preds}'"), "Permission denied"),
        (OSError("Could not read encrypted metadata, no decryption found"), "a feature"),
        (pq.core.pa.ArrowNotImplementedError("LZO codec support not implemented"), "a feature"),
    ]:
        with pytest.raises(InputError, match=words) as raised:
            run(preds)
        assert ("damaged" in str(raised.value), str(raised.value).count(preds)) == (False, 1), (
            failure
        )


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
