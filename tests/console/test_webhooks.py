"""Webhooks, against receivers on loopback."""

import json
from datetime import datetime

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from runbreaker.console.webhooks import sending
from tests.support.console import conform
from tests.support.processes import eventually

KEY = "a-webhook-key-for-the-tests"


def add(acme, url, **fields):
    webhook = acme.do("POST", "/webhooks", {"url": url, **fields})
    return webhook | {"deliveries": f"/webhooks/{webhook['id']}/deliveries"}


def test_events_from_now_on_are_signed_and_filtered(acme, receivers):
    everything, stops = receivers(), receivers()
    acme.trip("before")
    webhook, other = add(acme, everything.url), add(acme, stops.url, types=["run.stopped"])
    acme.trip("a")
    acme.call("b")
    acme.do("POST", "/runs/b/stop")
    eventually(lambda: len(everything.posts) == 2 and stops.posts)
    assert (everything.accepted(), stops.accepted()) == (["a", "b"], ["b"])
    post = everything.posts[0]
    event = Webhook(webhook["secret"]).verify(post.body, post.headers)
    conform(event, {"$ref": "#/components/schemas/Event"})
    assert (event["type"], event["id"]) == ("run.tripped", post.headers["webhook-id"])
    with pytest.raises(WebhookVerificationError):
        Webhook(other["secret"]).verify(post.body, post.headers)
    assert webhook["secret"] not in acme.request("GET", "/webhooks").text
    assert acme.member("viewer").rows("/webhooks")[0]["url"] == f"http://127.0.0.1:{everything.port}/…"


def test_a_failure_is_retried_before_the_next_event_and_shown(acme, receiver):
    receiver.statuses = [500, 429]
    webhook = add(acme, receiver.url)
    acme.trip("a")
    acme.trip("b")
    deliveries = acme.wait_for(webhook["deliveries"], 4)[::-1]
    assert [post.run_id for post in receiver.posts] == ["a", "a", "a", "b"]
    assert len({post.headers["webhook-id"] for post in receiver.posts[:3]}) == 1
    assert [(each["attempt"], each["outcome"], each["status"]) for each in deliveries] == [
        (1, "retrying", 500),
        (2, "retrying", 429),
        (3, "delivered", 204),
        (1, "delivered", 204),
    ]
    assert deliveries[0]["attempted_at"] < deliveries[0]["next_attempt_at"] < deliveries[1]["next_attempt_at"]


def test_an_event_is_given_up_on_410_and_the_next_goes_on(acme, receiver):
    receiver.statuses = [410]
    webhook = add(acme, receiver.url)
    acme.trip("a")
    acme.trip("b")
    assert [each["outcome"] for each in acme.wait_for(webhook["deliveries"], 2)] == ["delivered", "failed"]


@pytest.mark.parametrize(
    ("header", "least", "most"), [("40", 40, 55), ("Fri, 01 Jan 2100 00:00:00 GMT", 3600, 3615), ("soon", 0.8, 15)]
)
def test_an_endpoints_retry_after_is_obeyed(acme, receiver, header, least, most):
    receiver.statuses, receiver.retry_after = [429], header
    webhook = add(acme, receiver.url)
    acme.trip("a")
    first = eventually(lambda: acme.rows(webhook["deliveries"]))[-1]
    pause = datetime.fromisoformat(first["next_attempt_at"]) - datetime.fromisoformat(first["attempted_at"])
    assert least <= pause.total_seconds() <= most


def test_a_message_that_slack_refuses_is_given_up_and_the_next_goes_on(acme, receiver):
    receiver.statuses = [400]
    webhook = add(acme, receiver.url, format="slack")
    acme.trip("a")
    acme.trip("b")
    assert [each["outcome"] for each in acme.wait_for(webhook["deliveries"], 2)] == ["delivered", "failed"]


def test_pauses_double_up_to_a_limit_and_end_after_a_day():
    for attempt, most in [(1, 1), (2, 2), (5, 16), (11, 600), (5000, 600)]:
        assert 0.8 * most <= sending.pause_after(attempt, 0, 500) <= most
    assert sending.pause_after(2, 90_000, 500) is not None
    assert sending.pause_after(3, 90_000, 500) is None


def test_deliveries_survive_a_restart(live, acme, receiver):
    webhook = add(acme, receiver.url)
    acme.trip("a")
    acme.wait_for(webhook["deliveries"], 1)
    receiver.status = 503
    acme.trip("b")
    acme.wait_for(webhook["deliveries"], 2)
    live.stop_console()
    acme.trip("c")
    receiver.status = 200
    live.restart()
    eventually(lambda: "c" in receiver.accepted())
    assert receiver.accepted() == ["a", "b", "c"]
    attempts = [each["attempt"] for each in acme.wait_for(webhook["deliveries"], len(receiver.posts))[1:-1]]
    assert attempts == list(range(len(receiver.posts) - 2, 0, -1))
    assert Webhook(webhook["secret"]).verify(receiver.posts[-1].body, receiver.posts[-1].headers)


def test_a_hanging_endpoint_delays_no_other(acme, receivers):
    hanging, healthy = receivers(), receivers()
    hanging.answering.clear()
    add(acme, hanging.url)
    add(acme, healthy.url)
    for run_id in "abc":
        acme.trip(run_id)
    eventually(lambda: hanging.posts and healthy.accepted() == ["a", "b", "c"])
    assert {post.run_id for post in hanging.posts} == {"a"}


def test_a_redirect_is_not_followed(acme, receivers):
    first, second = receivers(), receivers()
    first.status, first.location = 307, second.url
    webhook = add(acme, first.url)
    acme.trip("a")
    assert "redirects are not followed" in acme.wait_for(webhook["deliveries"], 1)[0]["error"]
    assert second.posts == []


def test_only_the_console_that_owns_the_organization_sends(live, acme, receiver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(live.feed, "owns", lambda org_id: False)
        add(acme, receiver.url)
        acme.trip("a")
        acme.wait_for("/runs/a/receipts", 3)
        acme.trip("b")
        acme.wait_for("/runs/b/receipts", 3)
        assert receiver.posts == []
    assert eventually(lambda: receiver.accepted() == ["a", "b"])


def test_loopback_is_refused_when_added_and_again_when_connecting(acme, receiver, restart):
    urls = [receiver.url, f"http://localhost:{receiver.port}/"]
    webhooks = [add(acme, url) for url in urls]
    restart(webhook_allow_private=False)
    for url in [*urls, f"http://2130706433:{receiver.port}/", f"http://[::ffff:127.0.0.1]:{receiver.port}/"]:
        reply = acme.request("POST", "/webhooks", {"url": url})
        assert reply.refusal == (400, "invalid_value", "url")
        assert "RUNBREAKER_WEBHOOK_ALLOW_PRIVATE" in reply.text
    acme.trip("a")
    for webhook in webhooks:
        assert "private or loopback" in acme.wait_for(webhook["deliveries"], 1)[0]["error"]
    assert receiver.posts == []


def test_a_secret_follows_the_setting_that_it_was_made_under(acme, receiver, restart):
    webhook = add(acme, receiver.url)
    restart(owner_token=None)
    assert acme.request("POST", "/webhooks", {"url": receiver.url}).refusal == (409, "webhook_key_missing", None)
    acme.trip("a")
    assert "RUNBREAKER_WEBHOOK_KEY" in acme.wait_for(webhook["deliveries"], 1)[0]["error"]
    assert receiver.posts == []
    restart(webhook_key=KEY)
    [post] = eventually(lambda: receiver.posts)
    assert Webhook(webhook["secret"]).verify(post.body, post.headers)["subject"] == "a"


def test_a_test_is_sent_signed_and_its_outcome_told(acme, receiver):
    webhook = add(acme, receiver.url, types=["cap.reached"])
    receiver.statuses = [404]
    failed, delivered = (acme.do("POST", f"/webhooks/{webhook['id']}/test") for _ in range(2))
    assert [(each["outcome"], each["status"]) for each in (failed, delivered)] == [("failed", 404), ("delivered", 204)]
    first, second = (Webhook(webhook["secret"]).verify(post.body, post.headers) for post in receiver.posts)
    conform(first, {"$ref": "#/components/schemas/Event"})
    assert (first["type"], first["id"] == second["id"]) == ("webhook.test", False)


def test_a_slack_message_has_the_facts_and_a_link_and_no_markup_of_users(acme, receiver, restart):
    restart(console_url="https://console.example.com")
    acme.do("PATCH", f"/keys/{acme.key_id}", {"name": "<!channel> *bold*\nKey: forged"})
    add(acme, receiver.url, format="slack")
    acme.trip("a|b>&<c", tags={"team": "<https://evil.example|click>"} | {f"t{n}": "&" * 256 for n in range(9)})
    message = json.loads(eventually(lambda: receiver.posts)[0].body)
    headline, facts, link = (block["text"] for block in message["blocks"])
    assert headline == {
        "type": "plain_text",
        "text": "The run a|b&gt;&amp;&lt;c tripped at its budget.",
        "emoji": False,
    }
    assert (facts["type"], len(facts["text"])) == ("plain_text", 3000)
    assert facts["text"].startswith("Spent: $0.02 of $0.01\nKey: &lt;!channel&gt; *bold* Key: forged (…")
    assert link["text"] == f"<https://console.example.com/run?id=a%7Cb%3E%26%3Cc&amp;org={acme.org_id}|Open the run>"
    assert "team=&lt;https://evil.example|click&gt;" in message["text"]
    assert (message["text"].count("<"), message["mrkdwn"]) == (1, False)
