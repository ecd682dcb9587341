"""A key's terms, its editing and its rotation; and the keys of a Developer."""

import pytest

from tests.support.processes import eventually

TERMS = {"from": "header:x-job", "budget_usd": "2.500000", "ttl_seconds": 600, "mode": "strict", "holds": "limit"}
TERMS |= {"on_loop": "stop", "max_calls": 40, "at_line": "pause"}


def test_a_key_keeps_its_terms_and_an_edit_touches_only_its_fields(acme):
    terms = {"runs": TERMS, "models": ["gpt-5*"], "require_tags": ["customer"]}
    key = acme.do("POST", "/keys", {"name": "ci", "expires_at": "2099-01-31T09:00:00+01:00", **terms})
    del key["secret"]
    assert key == key | terms | {"expires_at": "2099-01-31T08:00:00.000Z"}
    path = f"/keys/{key['id']}"
    assert acme.do("PATCH", path, {"name": "cd"}) == acme.do("PATCH", path, {}) == key | {"name": "cd"}
    cleared = acme.do("PATCH", path, {"runs": {"from": "session"}, "models": None, "expires_at": None})
    assert cleared["runs"] == dict.fromkeys(TERMS) | {"from": "session", "holds": "watched", "at_line": "trip"}
    assert (cleared["models"], cleared["expires_at"], cleared["require_tags"]) == ([], None, ["customer"])
    acme.key_id = key["id"]
    assert (acme.call("r").code, acme.call("s", tags={"customer": "a"}).outcome) == ("tag_required", "admitted")


@pytest.mark.parametrize(
    ("field", "param"),
    [
        *[({"runs": {"from": source}}, "runs.from") for source in ("", "header:", "header:a b", "header:X-Api-Key")],
        ({"runs": {"from": "trace", "ttl_seconds": 59}}, "runs.ttl_seconds"),
        ({"runs": {"from": "trace", "budget_usd": 5}}, "runs.budget_usd"),
        *[({"expires_at": time}, "expires_at") for time in ("soon", 1900000000, "9999-01-01", "0001-01-01")],
        ({"models": "gpt-5"}, "models"),
        ({"require_tags": [""]}, "require_tags.0"),
    ],
    ids=str,
)
def test_bad_terms_are_refused_by_name(acme, field, param):
    assert acme.request("PATCH", f"/keys/{acme.key_id}", field).refusal == (400, "invalid_value", param)


def test_rotation_keeps_the_key_and_ends_the_old_secret_after_its_grace(live, acme):
    first = acme.do("POST", "/keys", {"name": "ci"})
    path, acme.key_id = f"/keys/{first['id']}", first["id"]
    acme.do("PUT", f"{path}/caps/total", {"limit_usd": "5"})
    acme.call("r", "0.25")
    second = acme.do("POST", f"{path}/rotate", {"grace_seconds": 600})
    assert [live.run(live.link.key(key["secret"])).id for key in (second, first)] == [first["id"]] * 2
    assert (second["hint"], bool(second["old_secret_expires_at"])) == (second["secret"][-4:], True)
    third = acme.do("POST", f"{path}/rotate")
    assert [bool(live.run(live.link.key(key["secret"]))) for key in (third, second, first)] == [True, False, False]
    assert acme.get(f"{path}/caps/total")["spent_usd"] == "0.250000"


def test_what_would_have_no_effect_is_refused(acme):
    path = f"/keys/{acme.key_id}"
    acme.do("DELETE", path)
    for method, rest, body in ("PUT", "/caps/day", {"limit_usd": "1"}), ("PATCH", "", {}), ("POST", "/rotate", {}):
        assert acme.request(method, path + rest, body).refusal == (409, "conflict", None)
    for pattern in "*", "acme*", "m%20":
        reply = acme.request("PUT", f"/prices/{pattern}", {"input_per_mtok": "1", "output_per_mtok": "1"})
        assert reply.refusal == (400, "invalid_value", "model")


def test_a_developer_cannot_leave_the_cap_on_their_tag(acme):
    ada = acme.member("developer")
    acme.do("PUT", "/tags/member/caps/day", {"limit_usd": "0.02"})
    assert ada.request("POST", "/keys", {"name": "k", "tags": {"member": "other"}}).refusal[::2] == (400, "tags")
    first, second = (ada.do("POST", "/keys", {"name": "k", "tags": {"env": "dev"}}) for _ in range(2))
    assert (first["tags"], first["member_id"]) == ({"env": "dev", "member": ada.member_id}, ada.member_id)
    assert ada.request("PATCH", f"/keys/{first['id']}", {"tags": {}}).status == 403
    assert acme.do("PATCH", f"/keys/{second['id']}", {"tags": {}})["tags"] == {"member": ada.member_id}
    acme.key_id = first["id"]
    acme.call("a", "0.02", tags={"member": "other"})
    ada.do("DELETE", f"/keys/{first['id']}")
    ada.do("POST", f"/keys/{second['id']}/rotate")
    acme.key_id = second["id"]
    for tags in {}, {"member": "another"}:
        refused = acme.call(f"b{len(tags)}", tags=tags)
        assert (refused.code, refused.scope) == ("budget_exceeded", "tag")
    assert ada.rows(f"/tags/member/values/{ada.member_id}/caps")[0]["spent_usd"] == "0.020000"


def test_a_role_changes_at_once_and_a_removed_developers_keys_end(acme):
    ada = acme.member("viewer")
    assert acme.do("PATCH", f"/members/{ada.member_id}", {"role": "developer"})["name"] == "viewer"
    ada.do("POST", "/keys", {"name": "hers"})
    acme.do("DELETE", f"/members/{ada.member_id}")
    assert [bool(key["revoked_at"]) for key in acme.rows("/keys")] == [False, True]
    assert acme.request("PATCH", f"/members/{acme.get('/me')['id']}", {"role": "admin"}).status == 409
    [edit] = eventually(lambda: acme.rows("/audit?kind=member_edited"))
    assert (edit["was"]["role"], edit["detail"]["role"]) == ("viewer", "developer")


def test_an_empty_tag_or_an_empty_list_of_models_is_refused(acme):
    for body, param in (
        ({"tags": {"customer": ""}}, "tags.customer"),
        ({"tags": {"a": " "}}, "tags.a"),
        ({"models": []}, "models"),
    ):
        assert acme.request("POST", "/keys", body | {"name": "k"}).refusal == (400, "invalid_value", param)
        assert acme.request("PATCH", f"/keys/{acme.key_id}", body).refusal == (400, "invalid_value", param)
    acme.do("PATCH", f"/keys/{acme.key_id}", {"models": ["m"]})
    assert acme.do("PATCH", f"/keys/{acme.key_id}", {"models": None})["models"] == []
