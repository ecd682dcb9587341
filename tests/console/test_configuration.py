"""Keys, caps, the policy, prices and the audit trail."""

import pytest

from tests.support.console import escaped
from tests.support.processes import eventually

RATES = {"input_per_mtok": "5", "output_per_mtok": "0.000000075"}


def test_a_key_shows_its_secret_once_and_is_revoked_for_good(live, acme):
    reply = acme.request("POST", "/keys", {"name": "<b>ci</b>", "tags": {"team": "search"}, "require_run": True})
    secret, key_id = reply.json["secret"], reply.json["id"]
    assert (reply.status, reply.headers["Cache-Control"]) == (201, "no-store")
    assert live.run(live.link.key(secret)).tags == {"team": "search"}
    assert acme.get(f"/keys/{key_id}") | {"secret": secret} == reply.json
    assert secret not in acme.request("GET", "/keys").text
    assert not [path for path in live.data.glob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert acme.do("DELETE", f"/keys/{key_id}")["revoked_at"]
    acme.key_id = key_id
    assert acme.call("r").code == "invalid_api_key"


def test_lists_are_paged_by_cursor(acme):
    for number in range(4):
        acme.do("POST", "/keys", {"name": f"key {number}"})
    pages = [acme.get("/keys?limit=2")]
    while pages[-1]["next_cursor"]:
        pages.append(acme.get(f"/keys?limit=2&cursor={pages[-1]['next_cursor']}"))
    assert [len(page["data"]) for page in pages] == [2, 2, 1]
    assert [key for page in pages for key in page["data"]] == acme.rows("/keys")


@pytest.mark.parametrize("scope", ["key", "org"])
def test_a_cap_binds_at_once_and_shows_its_window(acme, scope):
    caps = f"/keys/{acme.key_id}/caps" if scope == "key" else "/org/caps"
    assert acme.request("GET", f"{caps}/day").status == 404
    assert acme.do("PUT", f"{caps}/day", {"limit_usd": "0.02"})["armed"] is True
    acme.do("PUT", f"{caps}/total", {"limit_usd": "9", "armed": False, "mode": "loose"})
    acme.call("a", "0.02")
    refused = acme.call("b")
    assert (refused.code, refused.scope, refused.window) == ("budget_exceeded", scope, "day")
    day, total = acme.rows(caps)
    assert (day["limit_usd"], day["spent_usd"], day["held_usd"], day["waiting"]) == (
        "0.020000",
        "0.020000",
        "0.000000",
        0,
    )
    assert day["resets_at"].endswith("T00:00:00.000Z")
    assert (total["armed"], total["mode"], total["resets_at"]) == (False, "loose", None)
    assert acme.rows("/caps") == [day, total]
    acme.do("DELETE", f"{caps}/day")
    assert acme.call("b").outcome == "admitted"


def test_a_policy_change_touches_only_its_fields(live, acme):
    before = acme.get("/policy")
    assert (before["self_declare_threshold_usd"], before["fallback_price"]) == ("25.000000", None)
    change = {"default_budget_usd": "0.500000", "warn_at": [0.5, 0.95, 1], "timezone": "Asia/Kathmandu"}
    assert acme.do("PATCH", "/policy", change) == before | change
    priced = acme.do("PATCH", "/policy", {"fallback_price": RATES})
    assert priced["fallback_price"]["output_per_mtok"] == "0.000000075"
    assert acme.do("PATCH", "/policy", priced) == priced
    assert acme.do("PATCH", "/policy", {"fallback_price": None}) == acme.do("PATCH", "/policy", {}) == before | change


@pytest.mark.parametrize("model", ["m", "meta/llama-3:8b", "../x", "100%", "%2F", "a'b\"c", "{x}", "a b+é?#", "-"])
def test_any_model_name_can_be_priced(live, acme, model):
    path = f"/prices/{escaped(model)}"
    price = acme.do("PUT", path, RATES)
    assert (price["model"], price["input_per_mtok"], price["cache_read_per_mtok"]) == (model, "5.000000", None)
    assert acme.rows("/prices") == [acme.get(path)] == [acme.get(f"/prices/-?model={escaped(model)}")] == [price]
    acme.do("DELETE", path)
    assert acme.request("GET", path).status == acme.request("DELETE", path).status == 404


def test_a_slash_in_a_model_name_needs_no_escape(acme):
    assert acme.do("PUT", "/prices/meta/llama", RATES)["model"] == "meta/llama"


def test_the_audit_trail_names_who_changed_what(acme):
    admin = acme.member("admin")
    admin.do("PUT", "/org/caps/week", {"limit_usd": "3"})
    eventually(lambda: [change for change in acme.rows("/audit") if change["kind"] == "cap_set"])
    latest, added = acme.rows("/audit?limit=2")
    assert (latest["actor"], latest["actor_name"], latest["detail"]["limit_usd"]) == (
        admin.member_id,
        "admin",
        "3.000000",
    )
    assert (added["kind"], added["actor"]) == ("member_added", acme.get("/me")["id"])
