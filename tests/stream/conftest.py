import pytest

from calsweep.stream import held


@pytest.fixture
def small_parts(monkeypatch):
    """So that a few batches fill a part."""
    monkeypatch.setattr(held, "PART_BYTES", 8000)
