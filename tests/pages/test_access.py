"""Sign-in, roles, forged forms, other organizations, bad addresses and outages, against a console in this process."""

import time
from urllib.parse import quote

import pytest

from runbreaker.console.auth.attempts import MAX_FAILURES
from runbreaker.console.pages.base import cookie
from runbreaker.console.pages.routes import ROUTES
from tests.pages.visitor import Visitor
from tests.support.console import eventually, history_away, log_away

FORMS = [route for route in ROUTES if route.action]
SESSION = "runbreaker_session"


@pytest.fixture
def owner(live, acme):
    return Visitor(live.port, acme.token)


def test_every_page_asks_for_a_sign_in(live):
    stranger = Visitor(live.port)
    for route in ROUTES:
        for reply in [stranger.get(route.path)] + [stranger.post(route.path)] * bool(route.action):
            location = reply.headers["Location"].removesuffix("&note=unsaved")
            assert (reply.status, location) == (303, f"/sign-in?next={quote(route.path, safe='')}")


def test_the_cookie_is_hidden_from_scripts_and_is_not_the_token(live, acme, owner):
    morsel = owner.cookies[SESSION]
    assert (morsel["httponly"], morsel["samesite"], morsel["secure"]) == (True, "Lax", "")
    assert acme.token not in morsel.value
    assert acme.token.encode().hex().upper() not in morsel.value
    assert owner.get("/api/v1/keys").status == 401
    assert owner.get("/api/v1/keys", {"Authorization": f"Bearer {morsel.value}"}).status == 401
    policy = owner.get("/runs").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_behind_tls_the_cookie_is_secure(live, acme):
    visitor = Visitor(live.port)
    visitor.post("/sign-in", {"token": f" {acme.token}\r\n"}, {"X-Forwarded-Proto": "https"})
    assert [(name, morsel["secure"]) for name, morsel in visitor.cookies.items()] == [(f"__Host-{SESSION}", True)]
    assert visitor.get("/runs").status == 200


def test_a_console_that_did_not_issue_a_cookie_accepts_it_and_its_forms(live, acme, owner):
    live.restart()
    assert owner.post("/keys", {"name": "later"}).status == 200
    assert acme.rows("/keys")[-1]["name"] == "later"


def test_a_cookie_cannot_be_altered_outlived_or_made_from_the_directory(live, acme, owner):
    viewer = acme.member("viewer")
    member, now = live.console.context.directory.member(acme.token), int(time.time())
    theirs = Visitor(live.port, viewer.token).cookies[SESSION].value
    expired = cookie.issue(member, acme.token, now - cookie.LIFETIME_SECONDS)
    for forged in (
        theirs.replace(viewer.member_id, member.id),
        expired,
        expired.replace(f".{now}.", f".{now + 999}."),
        cookie.issue(member, member.token_hash, now),
        theirs.rpartition(".")[0] + ".",
        "a.b.c.d.e",
        "\xff.\xfe",
    ):
        assert owner.get("/runs", {"Cookie": f"{SESSION}={forged}"}).status == 303, forged


def test_failed_sign_ins_are_limited_and_never_echo_the_token(live, acme):
    replies = [Visitor(live.port).post("/sign-in", {"token": "not-a-token"}) for _ in range(MAX_FAILURES + 1)]
    assert [reply.status for reply in replies] == [401] * MAX_FAILURES + [429]
    assert int(replies[-1].headers["Retry-After"]) > 0
    assert "not-a-token" not in replies[0].text


@pytest.mark.parametrize(
    "wanted",
    ["//example.com", "/\\example.com", "https://example.com", "/\t/example.com", "/runs\r\nX: y", "/sign-out"],
)
def test_sign_in_leads_nowhere_but_to_a_page(live, acme, wanted):
    reply = Visitor(live.port).post("/sign-in", {"token": acme.token, "next": wanted})
    assert reply.headers["Location"] == "/runs"


def test_a_form_needs_its_own_sessions_token_and_its_own_site(live, acme, owner):
    others = Visitor(live.port, acme.token).csrf
    for path in [route.path for route in FORMS]:
        for fields, headers in (
            ({"csrf": ""}, {}),
            ({"csrf": others}, {}),
            ({"csrf": "é"}, {}),
            ({}, {"Sec-Fetch-Site": "same-site"}),
            ({}, {"Origin": "http://127.0.0.1:1"}),
            ({}, {"Origin": "null"}),
        ):
            assert owner.post(path, {"name": "forged", "role": "owner"} | fields, headers).status == 403, path
    assert owner.post("/sign-out", {}, {"Sec-Fetch-Site": "cross-site"}).status == 403
    assert (len(acme.rows("/keys")), len(acme.rows("/members"))) == (1, 1)
    assert owner.post("/keys", {"name": "real"}, {"Origin": f"http://127.0.0.1:{live.port}"}).status == 200
    assert Visitor(live.port).post("/sign-in", {"token": acme.token}, {"Sec-Fetch-Site": "cross-site"}).status == 403


def test_the_last_owner_cannot_remove_themselves(acme, owner):
    reply = owner.post(f"/members/remove?id={acme.get('/me')['id']}")
    assert (reply.status, "The last Owner cannot be removed" in reply.text) == (409, True)


def test_a_viewer_does_not_see_the_secret_part_of_a_webhooks_url(live, acme):
    webhook = acme.do("POST", "/webhooks", {"url": f"http://127.0.0.1:{live.port}/T0/s3cret", "types": ["cap.warned"]})
    viewer = Visitor(live.port, acme.member("viewer").token)
    for path in ("/webhooks", f"/webhook?id={webhook['id']}"):
        assert f"127.0.0.1:{live.port}/…" in viewer.words(path)
        assert "s3cret" not in viewer.get(path).text


def test_no_address_or_form_however_odd_is_a_server_error(acme, owner):
    acme.call("r")
    acme.wait_for("/runs", 1)
    reads = {
        "/runs": ["cursor", "search", "state", "key_id", "tag"],
        "/run": ["id", "cursor", "sub_cursor", "self"],
        "/spend": ["from", "to", "group_by"],
    }
    names = ["id", "key", "window", "model", "call", "cursor", "name", "tags", "url", "timezone", "warn_at", "run_id"]
    for odd in ("%00%ff%ed%a0%80%27%5C", "x" * 300):
        fields = "&".join(f"{name}={odd}" for name in names)
        for route in ROUTES:
            for query in [f"{name}={odd}&id=r" for name in reads.get(route.path, [])] + [fields]:
                assert owner.get(f"{route.path}?{query}").status < 500, (route.path, query)
            for query in ("", fields) if route.action else ():
                assert owner.send("POST", f"{route.path}?{query}", f"csrf={owner.csrf}&{fields}").status < 500
    assert "Spent$0.01" in owner.words("/spend?from=0001-01-01&to=9999-12-31")
    assert owner.send("POST", "/keys", b"name=\xff").status == 400
    assert owner.send("POST", "/keys", "a=b&" * 200).status == 400
    assert owner.post("/keys", {"name": "x" * 300_000}).status == 413
    assert "The console has no page at this address." in owner.words("/runs/r")
    assert owner.get("/static/../gate.py").status == 404


def test_without_the_history_a_run_is_still_shown_and_stopped(live, acme, owner):
    acme.call("r")
    with history_away(live):
        reply = owner.get("/runs")
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert "Budgets are still enforced" in reply.text
        assert "No runs yet" not in reply.text
        assert "has spent $0.01 of its $1.00 budget" in owner.words("/run?id=r")
        assert owner.post("/run/stop?id=r").status == 303
    assert acme.get("/runs/r")["state"] == "stopped"


def test_without_the_ledger_pages_say_so_and_a_form_keeps_what_was_typed(live, acme, owner, monkeypatch):
    acme.trip("r")
    eventually(lambda: acme.rows("/runs?state=tripped"))
    monkeypatch.setattr("runbreaker.log.link.CHANGE_TIMEOUT", 0.5)
    with log_away(live.console.context.log):
        assert "This run tripped because it spent $0.02 of its $0.01 budget." in owner.words("/run?id=r")
        reply = owner.post("/keys", {"name": "typed"})
    assert reply.status == 503
    for words in ("may still take effect", 'value="typed"', "figures cannot be shown"):
        assert words in reply.text
