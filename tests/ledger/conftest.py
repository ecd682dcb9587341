import pytest

from tests.ledger.scripted import ScriptedLedger


@pytest.fixture
def ledger():
    return ScriptedLedger()
