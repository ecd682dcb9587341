"""The console as deployed, with a real edge: embedded, and on Kafka."""

import json
from contextlib import closing

from standardwebhooks import Webhook

from tests.support.console import conform
from tests.support.deployment import checked, http
from tests.support.processes import eventually
from tests.support.standins.provider import call_c
from tests.support.standins.webhook_receiver import Receiver


def call(org, run_id):
    headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": run_id, "x-recovea-run-budget": "0.01"}
    return http.post(f"{org.edges[0]}/v1/chat/completions", json=call_c(), headers=headers).status_code


def test_a_runaway_reaches_the_api_the_stream_and_a_webhook(org):
    with closing(Receiver()) as receiver:
        webhook = checked(org.api("POST", "/webhooks", json={"url": receiver.url, "types": ["run.refused"]}))
        assert [call(org, "jobs/7"), call(org, "jobs/7")] == [200, 402]
        [post] = eventually(lambda: receiver.posts)
        checked(org.api("DELETE", f"/webhooks/{webhook['id']}"))
    event = Webhook(webhook["secret"]).verify(post.body, post.headers)
    assert (event["subject"], event["data"]["spent_usd"]) == ("jobs/7", "0.010500")
    arguments = ["tail", "--after", "0", "--type", "run.refused", "--count", "1", "--json"]
    assert json.loads(org.deployment.command(*arguments, RUNBREAKER_TOKEN=org.token).stdout) == event
    [served] = org.receipts("jobs/7", "served")
    conform(served, {"$ref": "#/components/schemas/Receipt"})
    assert served["pricing"]["lines"][0]["model"] == "m"


def test_the_operator_replaces_a_lost_owner_token(org):
    token = org.deployment.command("owner", "--org", org.id).stdout.strip()
    assert checked(org.api("GET", "/me", token=token))["role"] == "owner"
    assert eventually(lambda: org.api("GET", "/me").status_code == 401)
