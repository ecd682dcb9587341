"""Bad input gets a 4xx that names the cause, and changes nothing."""

import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runbreaker.console.api import requests
from runbreaker.console.api.routes import ROUTES
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import field_names, parse
from tests.support.console import Tenant

RATES = {"input_per_mtok": "5", "output_per_mtok": "15"}


@pytest.fixture(scope="module")
def acme(live):
    return Tenant(live)


@pytest.mark.parametrize(
    ("method", "path", "body", "code", "param"),
    [
        ("POST", "/keys", {}, "missing_field", "name"),
        ("POST", "/keys", {"nmae": "a"}, "unknown_field", "nmae"),
        *[
            ("POST", "/keys", {"name": name}, "invalid_value", "name")
            for name in ("", " ", "x" * 257, 7, None, "\ud800")
        ],
        ("POST", "/keys", {"name": "a", "require_run": "yes"}, "invalid_value", "require_run"),
        ("POST", "/keys", {"name": "a", "tags": ["a"]}, "invalid_value", "tags"),
        ("POST", "/keys", {"name": "a", "tags": {"a": 1}}, "invalid_value", "tags.a"),
        ("POST", "/keys", {"name": "a", "tags": dict.fromkeys("abcdefghijklmnopq", "x")}, "invalid_value", "tags"),
        ("POST", "/keys", b'{"name": "a", "name": "b"}', "invalid_value", "name"),
        ("POST", "/keys", {"name": "a", "tags": {"": "x"}}, "invalid_value", "tags"),
        ("POST", "/members", {"name": "a", "role": "root"}, "invalid_value", "role"),
        *[
            ("PUT", "/org/caps/day", {"limit_usd": limit}, "invalid_value", "limit_usd")
            for limit in (5, 0.5, True, None, "", "-1", "1e3", "NaN", "0,50", "$5", "0.0000001", "9" * 5000, "٣")
        ],
        ("PUT", "/org/caps/day", {"limit_usd": "1", "mode": "strict"}, "invalid_value", "mode"),
        ("PUT", "/org/caps/year", {"limit_usd": "1"}, "invalid_value", "window"),
        ("PUT", "/prices/m", {"input_per_mtok": "1"}, "missing_field", "output_per_mtok"),
        ("PUT", "/prices/" + "m" * 257, RATES, "invalid_value", "model"),
        ("PATCH", "/policy", {"timezone": "../../etc/passwd"}, "invalid_value", "timezone"),
        ("PATCH", "/policy", {"default_mode": None}, "invalid_value", "default_mode"),
        ("PATCH", "/policy", {"default_mode": "strict", "max_wait_seconds": -1}, "invalid_value", "max_wait_seconds"),
        ("PATCH", "/policy", {"max_wait_seconds": True}, "invalid_value", "max_wait_seconds"),
        *[("PATCH", "/policy", {"warn_at": [at]}, "invalid_value", "warn_at.0") for at in (0, 80, float("nan"), True)],
        ("PATCH", "/policy", {"fallback_price": "5"}, "invalid_value", "fallback_price"),
        ("PATCH", "/policy", {"fallback_price": RATES | {"x": "1"}}, "unknown_field", "fallback_price.x"),
        ("POST", "/approvals", {"run_id": "a b", "budget_usd": "1"}, "invalid_value", "run_id"),
        ("POST", "/calls/c/correct", {"cost_usd": "-0.1"}, "invalid_value", "cost_usd"),
        ("POST", "/runs/r/stop", {"force": True}, "unknown_field", "force"),
        *[
            ("POST", "/webhooks", {"url": url}, "invalid_value", "url")
            for url in (
                "",
                "hooks",
                "file:///x",
                "http://",
                "http://[",
                "http://h:99999",
                "http://u:p@h/",
                "http://h/\n",
            )
        ],
        ("POST", "/webhooks", {"url": "http://h/", "types": ["run.exploded"]}, "invalid_value", "types.0"),
        *[("GET", f"{path}?cursor=x", None, "invalid_value", "cursor") for path in ("/keys", "/runs", "/audit")],
        ("GET", "/runs?cursor=%C3%A9", None, "invalid_value", "cursor"),
        *[("GET", f"/runs?limit={limit}", None, "invalid_value", "limit") for limit in (0, 1001, "x")],
        ("GET", "/runs?limit=1&limit=2", None, "invalid_value", "limit"),
        ("GET", "/runs?state=done", None, "invalid_value", "state"),
        ("GET", "/runs?tag=team", None, "invalid_value", "tag"),
        ("GET", "/runs?org_id=default", None, "unknown_field", "org_id"),
        ("GET", "/policy?x=1", None, "unknown_field", "x"),
        *[("GET", f"/spend?group_by={by}", None, "invalid_value", "group_by") for by in ("run", "tag:", "key:x")],
        ("GET", "/spend?from=yesterday", None, "invalid_value", "from"),
        ("GET", "/spend?from=2026-02-01&to=2026-01-01", None, "invalid_value", "to"),
        ("GET", "/spend?format=xml", None, "invalid_value", "format"),
        ("GET", "/events?after=soon", None, "invalid_value", "after"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_value_is_refused_by_name(acme, method, path, body, code, param):
    reply = acme.request(method, path, body)
    assert reply.refusal == (400, code, param)
    assert reply.json["error"]["message"].startswith(f"`{param}` ")
    assert acme.get("/policy")["default_mode"] == "line"


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"null",
        b"name=a",
        b'{"name": "\xff"}',
        b'{"\\ud800": 1}',
        b'{"a":' * 9 + b"1" + b"}" * 9,
        b"[" * 200_000,
    ],
    ids=lambda body: ascii(body[:16]),
)
def test_a_body_must_be_a_shallow_json_object(acme, body):
    assert acme.request("POST", "/keys", body).refusal == (400, "invalid_body", None)


def test_a_body_as_an_editor_saves_it_is_read(acme):
    assert acme.do("POST", "/keys", b'\xef\xbb\xbf{\r\n"name": "a"}\r\n')["name"] == "a"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(acme, chunked):
    body = json.dumps({"name": "x" * requests.MAX_BODY_BYTES}).encode()
    assert acme.request("POST", "/keys", iter([body]) if chunked else body).refusal == (413, "body_too_large", None)


def test_a_body_that_never_comes_is_refused(acme, monkeypatch):
    monkeypatch.setattr(requests, "BODY_SECONDS", 0.1)
    assert acme.request("POST", "/keys", b"{", {"Content-Length": "10"}).refusal == (408, "body_too_slow", None)


@pytest.mark.parametrize("odd", ["x" * 300, "%00", "%FF", "%0A", "%20", "%E2%80%AE"])
def test_an_id_that_cannot_exist_is_not_found(acme, odd):
    for method, path in [
        *[(method, f"/{things}/{odd}") for things in ("keys", "members", "webhooks") for method in ("GET", "DELETE")],
        ("GET", f"/runs/{odd}"),
        ("GET", f"/runs/{odd}/receipts"),
        ("POST", f"/runs/{odd}/stop"),
        ("DELETE", f"/prices/{odd}"),
        ("DELETE", f"/keys/{odd}/caps/day"),
    ]:
        assert acme.request(method, path).refusal == (404, "not_found", None), path


def test_an_empty_key_id_does_not_mean_the_organization(acme):
    assert acme.request("PUT", "/keys/-/caps/day?key_id=", {"limit_usd": "1"}).refusal == (
        400,
        "invalid_value",
        "key_id",
    )


def test_a_token_pasted_with_its_carriage_return_is_not_logged(live, acme, caplog):
    with socket.create_connection(("127.0.0.1", live.port), timeout=60) as connection:
        connection.sendall(
            f"GET /api/v1/me HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {acme.token}\r\r\n\r\n".encode()
        )
        assert b" 400 " in connection.recv(100)
    assert acme.token not in caplog.text


def test_unknown_routes_and_methods_answer_in_json(acme):
    assert acme.request("GET", "/nothing").refusal == (404, "not_found", None)
    reply = acme.request("PUT", "/policy")
    assert (reply.refusal, reply.headers["Allow"]) == ((405, "method_not_allowed", None), "GET, PATCH")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just("0.5"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from([route.body for route in ROUTES if route.body]), st.data())
def test_any_json_is_either_taken_or_refused_by_name(model, data):
    body = data.draw(st.dictionaries(st.sampled_from(field_names(model)), VALUES))
    try:
        parse(model, body)
    except ConsoleError as error:
        assert error.status == 400
        assert error.param.partition(".")[0] in field_names(model)
        assert error.message.encode()
