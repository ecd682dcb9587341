"""Fixtures of a live console, for the suites of its API and of its pages."""

import pytest

from runbreaker.console.auth.attempts import Attempts
from runbreaker.schemas.commands import RemoveWebhook
from tests.support.console import LiveConsole, Tenant
from tests.support.standins.webhook_receiver import Receiver


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """One for each module, since chDB serves one directory at a time in a process."""
    live = LiveConsole(tmp_path_factory.mktemp("console"))
    try:
        live.restart()
        yield live
    finally:
        live.close()


@pytest.fixture
def acme(live):
    live.console.context.attempts = Attempts()
    tenant = Tenant(live)
    tenant.do("PATCH", "/policy", {"warn_at": []})
    return tenant


@pytest.fixture
def restart(live):
    """Restarts the console with other settings, and puts the usual ones back afterwards."""
    yield live.restart
    live.restart()


@pytest.fixture
def receivers(live):
    """Makes receivers. Their webhooks are removed before their ports are given up."""
    made = []

    def make():
        made.append(Receiver())
        return made[-1]

    yield make
    for org in list(live.link.directory.orgs.values()):
        for webhook in list(org.webhooks):
            live.run(live.link.change(RemoveWebhook(org_id=org.entry.org_id, actor="operator", webhook_id=webhook)))
    for each in made:
        each.close()


@pytest.fixture
def receiver(receivers):
    return receivers()
