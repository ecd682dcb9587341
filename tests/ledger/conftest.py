import pytest

from runbreaker.schemas.levels import LEVEL
from tests.ledger.scripted import ScriptedLedger


@pytest.fixture(params=range(1, LEVEL + 1), ids="level {}".format)
def ledger(request):
    """For rules that every level has."""
    return ScriptedLedger(level=request.param)


@pytest.fixture
def newest():
    return ScriptedLedger()


@pytest.fixture
def released():
    return ScriptedLedger(level=1)
