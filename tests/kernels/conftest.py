import pytest

from calsweep.kernels import cpu
from emulator import card
from emulator.host import FromHost


@pytest.fixture(params=["cpu", "emulated", "emulated backwards", "hardware"])
def kernels(request):
    if request.param == "cpu":
        return cpu
    if request.param == "hardware":
        request.getfixturevalue("hardware")
    else:
        request.getfixturevalue("emulator").order = card.DESCENDING * ("backwards" in request.param)
    return FromHost()
