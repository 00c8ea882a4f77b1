import pytest

from calsweep.stream import accumulator


@pytest.fixture
def small_parts(monkeypatch):
    """So that a few batches fill a part."""
    monkeypatch.setattr(accumulator, "_PART_BYTES", 8000)
