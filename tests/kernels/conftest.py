import pytest

from calsweep.kernels import cpu


@pytest.fixture(scope="module", params=["cpu"])
def kernels(request):
    """Each back end, taking and giving tensors on the host."""
    return cpu
