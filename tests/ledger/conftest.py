import pytest

from tests.ledger.scripted import ScriptedLedger


@pytest.fixture(params=[1, 2], ids=["level 1", "level 2"])
def ledger(request):
    """For rules that every level has."""
    return ScriptedLedger(level=request.param, audited=request.param == 1)


@pytest.fixture
def newest():
    return ScriptedLedger(audited=False)


@pytest.fixture
def released():
    return ScriptedLedger(level=1, audited=False)
