import os
from pathlib import Path

import pytest

from calsweep.io import storage


@pytest.mark.parametrize("folder", ["12:30", "run:1", "é #%20", "\udcff", "a.gz"])
def test_local_names_that_pyarrow_could_misread(folder):
    draft, target = storage.locate(folder) / "draft.gz", storage.locate(folder) / "new/file.gz"
    draft.write(b"content")
    draft.publish(target)
    with target.open() as stream:
        assert stream.read() == target.read() == Path(target.path).read_bytes() == b"content"
    assert folder in storage.locate(".").entries()
    target.remove()
    assert os.listdir(folder) == []
    storage.locate(folder).remove_tree()
    assert os.listdir() == []


def test_info_as_fingerprints_hash_it():
    Path("file").write_text("abc")
    os.utime("file", ns=(0, 1_700_000_000_123_456_789))
    expected = "Info(is_folder=False, size=3, changed_ns=1700000000123456789)"
    assert ascii(storage.locate("file").info()) == expected
    assert ascii(storage.locate(".").entries()["file"]) == expected


def test_a_write_is_synced_when_it_is_whole(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    storage.locate("file").write(b"content")
    storage.locate("file").sync()
    assert [(file.st_ino, file.st_size) for file in synced] == [(os.stat("file").st_ino, 7)]
