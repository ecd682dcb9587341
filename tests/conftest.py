"""The deployments that suites share. Tests keep apart by each using an organization of its own."""

import gc
from functools import cache, partial
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.sets import pytest_collection_modifyitems  # noqa: F401 (a hook)
from tests.support.embedded import Embedded
from tests.support.standins.provider import StandIn
from tests.support.tools.broker import running_broker
from tests.support.tools.focus import failed_rules
from tests.support.tools.release import install_release

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")
# Hypothesis would also draw literals from whichever modules are loaded, so its examples would depend on other tests.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The SDKs that tests import make a large heap with no garbage, which every full collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # as in the servers
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """So that no command that a test starts finds the account of the real user's `exec`s."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        yield


@pytest.fixture(scope="session")
def provider():
    stand_in = StandIn().start()
    yield stand_in
    stand_in.stop()


@pytest.fixture(scope="session")
def outside(tmp_path_factory, provider):
    from tests.support.standins.outside import Outside

    with Outside(provider, tmp_path_factory.mktemp("outside")) as running:
        yield running


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with running_broker(tmp_path_factory.mktemp("kafka")) as servers:
        yield servers


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """`releases(level)` is the release that brought that level, installed at its first use."""
    return cache(lambda level: install_release(tmp_path_factory.mktemp("release"), level))


@pytest.fixture(scope="session")
def embedded(tmp_path_factory, provider):
    with Embedded(tmp_path_factory.mktemp("embedded"), provider.environment()) as running:
        yield running


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, provider, broker):
    from tests.support.cluster import Cluster

    with Cluster(tmp_path_factory.mktemp("cluster"), broker, provider.environment()) as running:
        yield running


@pytest.fixture(scope="session", params=["embedded", "kafka"])
def deployment(request):
    return request.getfixturevalue("cluster" if request.param == "kafka" else "embedded")


@pytest.fixture
def org(deployment):
    return deployment.new_org()


@pytest.fixture
def focus_validator(tmp_path):
    """Gives the FOCUS rules that a CSV breaks."""
    return partial(failed_rules, folder=tmp_path)
