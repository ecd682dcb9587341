"""Every role on every route, and no way from one organization into another."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from runbreaker.console.api.openapi import describe
from runbreaker.console.attempts import MAX_FAILURES, Attempts
from tests.support.console import OWNER_TOKEN, SPEC, Client, Tenant

ROLES = ("viewer", "admin", "owner")
OPERATIONS = [(method.upper(), path[len("/api/v1") :]) for path, item in SPEC["paths"].items() for method in item]
OPERATIONS.sort(key=lambda operation: (operation[0] == "DELETE", -len(operation[1])))
RATES = {"input_per_mtok": "5", "output_per_mtok": "15"}


def least_role(method, path):
    if method == "GET":
        return "viewer"
    return "owner" if path.startswith(("/members", "/orgs")) else "admin"


def body_for(method, path, url):
    bodies = {
        "/orgs": {"name": "Another"},
        "/members": {"name": "Ada", "role": "viewer"},
        "/keys": {"name": "another"},
        "/keys/{key_id}/caps/{window}": {"limit_usd": "7"},
        "/org/caps/{window}": {"limit_usd": "7"},
        "/policy": {"default_mode": "strict"},
        "/prices/{model}": RATES,
        "/approvals": {"run_id": "private-run", "budget_usd": "90"},
        "/calls/{call_id}/correct": {"cost_usd": "0.005"},
        "/webhooks": {"url": url},
    }
    return None if method in ("GET", "DELETE") else bodies.get(path)


def furnish(tenant, url):
    """Give the organization one of everything. Returns what fills each route's path."""
    tenant.do("PUT", f"/keys/{tenant.key_id}/caps/day", {"limit_usd": "100"})
    tenant.do("PUT", "/org/caps/day", {"limit_usd": "100"})
    tenant.do("PUT", "/prices/private-model", RATES)
    call = tenant.call("private-run", model="private-model", tags={"team": "private-team"}, estimated=True)
    tenant.stored()
    return {
        "key_id": tenant.key_id,
        "window": "day",
        "model": "private-model",
        "run_id": "private-run",
        "call_id": call.call_id,
        "member_id": tenant.member("viewer").member_id,
        "webhook_id": tenant.do("POST", "/webhooks", {"url": url})["id"],
    }


def test_the_openapi_file_is_current_and_served(live):
    assert json.loads(json.dumps(describe())) == SPEC, "run python -m runbreaker.console.api.openapi"
    assert Client(live, None).get("/openapi.json") == SPEC
    for schema in SPEC["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    names = [operation["operationId"] for item in SPEC["paths"].values() for operation in item.values()]
    assert len(set(names)) == len(names)
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(SPEC))) == set(SPEC["components"]["schemas"])


@pytest.mark.parametrize("role", ROLES)
def test_each_role_on_every_route(acme, receiver, role):
    ids, client = furnish(acme, receiver.url), acme.member(role)
    for method, path in OPERATIONS:
        needed = least_role(method, path)
        assert SPEC["paths"][f"/api/v1{path}"][method.lower()]["x-role"] == needed
        reply = client.request(method, path.format(**ids), body_for(method, path, receiver.url))
        if ROLES.index(role) < ROLES.index(needed) or path == "/orgs":
            assert reply.refusal == (403, "forbidden", None), (method, path)
        else:
            assert reply.status in (200, 201), (method, path, reply.text)


def test_no_route_answers_without_a_present_members_token(live, acme):
    gone = acme.member("owner")
    acme.do("DELETE", f"/members/{gone.member_id}")
    key_secret = acme.do("POST", "/keys", {"name": "no token"})["secret"]
    for method, path in OPERATIONS:
        for token in (None, "wrong", gone.token, key_secret):
            live.console.context.attempts = Attempts()
            reply = Client(live, token).request(method, re.sub(r"\{\w+\}", "x", path))
            assert reply.refusal == (401, "invalid_token", None), (method, path)


@pytest.mark.parametrize("outsider", ["another organization", "default"])
def test_no_route_reaches_another_organization(live, acme, receiver, outsider):
    ids = furnish(acme, receiver.url)
    client = Client(live, OWNER_TOKEN) if outsider == "default" else Tenant(live)
    reads = [path.format(**ids) for method, path in OPERATIONS if method == "GET" and path not in ("/events", "/audit")]
    before = [acme.get(path) for path in reads]
    private = [acme.org_id, "private-", *(ids[name] for name in ("key_id", "member_id", "webhook_id"))]
    filtered = [f"/runs?key_id={acme.key_id}", "/runs?search=private", "/runs?tag=team%3Dprivate-team"]
    filtered += [f"/spend?group_by={group}" for group in ("key", "model", "tag:team")]
    for path in filtered:
        assert client.rows(path) == []
    for method, path in sorted(OPERATIONS, key=lambda operation: operation[0] != "GET"):
        reply = client.request(method, path.format(**ids), body_for(method, path, receiver.url))
        if re.search(r"\{\w+_id\}", path):
            assert reply.refusal == (404, "not_found", None), (method, path)
        elif method == "GET":
            assert not [text for text in private if text in reply.text], path
    assert client.request("GET", f"/events?after={acme.org_id}-0").status == 400
    assert [acme.get(path) for path in reads] == before


def test_only_an_owner_of_default_makes_organizations(live):
    root = Client(live, OWNER_TOKEN)
    assert root.member("admin").request("POST", "/orgs", {"name": "No"}).status == 403
    reply = root.request("POST", "/orgs", {"name": "Yes"})
    me = Client(live, reply.json["owner_token"]).get("/me")
    assert (reply.status, me["role"], me["org"]["id"], me["org"]["name"]) == (201, "owner", reply.json["id"], "Yes")


def test_the_role_is_judged_before_the_body(acme):
    assert acme.member("viewer").request("POST", "/keys", b"{").status == 403


def test_the_last_owner_stays(acme):
    me = acme.get("/me")["id"]
    assert acme.request("DELETE", f"/members/{me}").refusal == (409, "conflict", None)
    heir = acme.member("owner")
    assert acme.do("DELETE", f"/members/{me}")["removed_at"]
    assert [member["id"] for member in heir.rows("/members")] == [heir.member_id]


def test_failed_sign_ins_are_limited_but_lock_nobody_out(live, acme):
    replies = [
        Client(live, f"guess-{number}").request("GET", "/me", headers={"X-Forwarded-For": f"192.0.2.{number}"})
        for number in range(MAX_FAILURES + 1)
    ]
    assert [reply.status for reply in replies] == [401] * MAX_FAILURES + [429]
    assert 0 < int(replies[-1].headers["Retry-After"]) <= 60
    assert acme.member("viewer").get("/me")["role"] == "viewer"


def test_a_short_token_cannot_be_guessed_past_the_limit():
    attempts = Attempts()
    assert attempts.allows("owner's desk", "short")
    for address in "owner's desk", "stranger":
        for _ in range(MAX_FAILURES):
            attempts.failed(address)
    assert attempts.allows("owner's desk", "short")
    assert not attempts.allows("stranger", "short")
    assert attempts.allows("stranger", OWNER_TOKEN)
