"""A console whose installation has yet to adopt the newest level."""

from contextlib import closing

import pytest

from runbreaker.schemas.commands import AdoptRules, Commands, CreateKey
from runbreaker.schemas.directory import KeyEntry
from runbreaker.schemas.levels import LEVEL
from tests.pages.visitor import Visitor
from tests.support.console import LiveConsole, eventually


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with closing(LiveConsole(tmp_path_factory.mktemp("console"), adopt=False)) as live:
        live.restart()
        yield live


def test_what_the_upgrade_adds_is_refused_and_announced_until_it_is_adopted(live, acme, receiver):
    newer = [
        ("PATCH", "/policy", {"on_loop": "stop"}),
        ("POST", "/keys", {"name": "k", "runs": {"from": "session"}}),
        ("PATCH", f"/keys/{acme.key_id}", {"name": "k"}),
        ("POST", f"/keys/{acme.key_id}/rotate", {}),
        ("PUT", "/tags/customer/caps/day", {"limit_usd": "1"}),
        ("POST", "/keys", {"name": "k", "caps": {"day": {"limit_usd": "1"}}}),
        ("POST", "/members", {"name": "m", "role": "developer"}),
        ("POST", "/webhooks", {"url": receiver.url, "format": "slack"}),
        ("POST", "/webhooks", {"url": receiver.url, "types": ["run.paused"]}),
    ]
    for request in newer:
        assert acme.request(*request).refusal == (409, "upgrade_not_adopted", None), request
    assert acme.do("PATCH", "/policy", {"max_wait_seconds": 7})["max_wait_seconds"] == 7
    owner = Visitor(live.port, acme.token)
    assert owner.open("/keys")(name="plain").status == 200
    assert (acme.get("/org")["adoption_due"], "adoption is due" in owner.words("/runs")) == (True, True)

    stored = KeyEntry(acme.org_id, "key_old", "old", "0" * 64, tags={"customer": "", "team": "a"})
    live.run(live.link.change(CreateKey(org_id=acme.org_id, actor="mem_1", key=stored)))
    assert acme.get("/keys/key_old")["tags"] == {"team": "a"}

    async def adopt():
        live.host.append(Commands("test", 0, [AdoptRules(LEVEL)]))

    live.run(adopt())
    eventually(lambda: not acme.get("/org")["adoption_due"])
    assert "adoption is due" not in owner.words("/runs")
    for request in newer:
        acme.do(*request)
    acme.do("PUT", "/tags/customer/caps/day", {"limit_usd": "0"})
    acme.key_id = "key_old"
    assert acme.call("r", tags={"customer": "acme"}).scope == "tag"  # the stored empty tag hides nothing
