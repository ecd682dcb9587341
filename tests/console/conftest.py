import pytest

from runbreaker.console.attempts import Attempts
from runbreaker.schemas.commands import RemoveWebhook
from tests.console.receiver import Receiver
from tests.console.rig import Rig, Tenant


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """One for each module, since chDB serves one directory at a time in a process."""
    rig = Rig(tmp_path_factory.mktemp("console"))
    try:
        rig.restart()
        yield rig
    finally:
        rig.close()


@pytest.fixture
def acme(rig):
    rig.console.context.attempts = Attempts()
    tenant = Tenant(rig)
    tenant.do("PATCH", "/policy", {"warn_at": []})
    return tenant


@pytest.fixture
def restart(rig):
    """Restarts the console with other settings, and puts the usual ones back afterwards."""
    yield rig.restart
    rig.restart()


@pytest.fixture
def receivers(rig):
    """Makes receivers. Their webhooks are removed before their ports are given up."""
    made = []

    def make():
        made.append(Receiver())
        return made[-1]

    yield make
    for org in list(rig.link.directory.orgs.values()):
        for webhook in list(org.webhooks):
            rig.run(rig.link.change(RemoveWebhook(org_id=org.entry.org_id, actor="operator", webhook_id=webhook)))
    for each in made:
        each.close()


@pytest.fixture
def receiver(receivers):
    return receivers()
