import pytest


@pytest.fixture
def deployment(embedded):
    """`exec` speaks only to an edge, so one kind of deployment will do."""
    return embedded
