import pytest

from runbreaker.edge.objects import watcher
from tests.support.standins.batches import BatchProvider


@pytest.fixture(scope="module")
def provider():
    stand_in = BatchProvider().start()
    yield stand_in
    stand_in.stop()


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(watcher, "LEAST_SECONDS", 0.05)
