"""Every type of event, as the stream, `tail` and both formats of webhook give it."""

import json
from typing import get_args

from runbreaker.cli.remote.tail import format_event
from runbreaker.console.exports.cloudevents import Event
from runbreaker.console.webhooks import slack
from runbreaker.schemas.commands import Admit, Quote, RunTerms
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.fields import TripType
from runbreaker.schemas.receipts import CapFigures, EdgeLost, Looping
from tests.support.console import conform
from tests.support.console_commands import run
from tests.support.processes import eventually

DETAILS = {
    "run.looping": Looping(1, 5, False),
    "cap.warned": CapFigures("key", "week", 8 * 10**8, 10**9, True, 0.8),
    "cap.reached": CapFigures("tag", "day", 10**9, 10**9, True, None, "customer", "big"),
    "edge.lost": EdgeLost(3, 25 * 10**7),
}
SAID = {
    "run.looping": ("r  $0.000000 of $0.000000  not enforced", "The run r is looping. Nothing is refused."),
    "cap.reached": ("customer=big (day)  $1.000000 of $1.000000", "The tag customer=big reached its day cap."),
    "model.unpriced": ("m  has no price", "The model m has no price, so its calls are refused."),
    "edge.lost": ("calls: 3  $0.250000 estimated", "An edge was lost with 3 calls under way."),
}


def test_every_type_has_its_words(live, acme):
    for name in get_args(TripType):
        detail = DETAILS[name].as_text() if name in DETAILS else {}
        receipt = Receipt(
            org_id=acme.org_id,
            seq=1,
            recorded_at=0,
            kind="",
            run_id="r",
            key_id=acme.key_id,
            model="m",
            event=name,
            detail=detail,
        )
        event = Event.of(receipt)
        conform(event.model_dump(), {"$ref": "#/components/schemas/Event"})
        line, headline = SAID.get(name, ("", "The "))
        assert line in format_event(event.model_dump())
        assert slack.message(event, live.link.directory.orgs[acme.org_id], None)["text"].startswith(headline)


def test_an_unpriced_model_is_announced_once_and_listed_until_it_has_a_price(live, acme, receiver):
    acme.do("POST", "/webhooks", {"url": receiver.url, "types": ["model.unpriced", "run.tripped"]})
    for _ in range(2):
        quote = Quote(0, unpriced=True)
        admit = Admit(org_id=acme.org_id, key_id=acme.key_id, run=RunTerms("r", 10**9), model="new-1", quote=quote)
        assert live.run(live.link.request(admit)).code == "model_not_priced"
    acme.trip("last")
    eventually(lambda: "last" in receiver.accepted())
    event, _ = (json.loads(post.body) for post in receiver.posts)
    assert (event["type"], event["subject"], event["data"]["model"]) == ("model.unpriced", "new-1", "new-1")
    assert "new-1  has no price" in run(acme, "tail", "--after", 0, "--type", "model.unpriced", "--count", 1)
    assert [each["model"] for each in acme.rows("/unpriced-models")] == ["new-1"]
    acme.do("PUT", "/prices/new-1", {"input_per_mtok": "1", "output_per_mtok": "1"})
    assert acme.rows("/unpriced-models") == []
