"""Caps on tags, through the API."""

import pytest

from tests.support.console import escaped


def test_each_value_has_its_own_cap_and_an_override_wins(acme):
    each = acme.do("PUT", "/tags/customer/caps/day", {"limit_usd": "0.02"})
    assert (each["tag"], each["value"], each["limit_usd"], each["spent_usd"]) == ("customer", None, "0.020000", None)
    own = "/tags/customer/values/big/caps/day"
    assert acme.request("GET", own).status == acme.request("DELETE", own).status == 404
    acme.do("PUT", own, {"limit_usd": "0.06"})

    def served(customer):
        calls = [acme.call(f"{customer}-{number}", "0.02", tags={"customer": customer}) for number in range(4)]
        return sum(call.outcome == "admitted" for call in calls)

    assert [served("small"), served("big")] == [1, 3]
    acme.stored()
    first = acme.get("/tags/customer/values?limit=1")
    rows = first["data"] + acme.rows(f"/tags/customer/values?cursor={first['next_cursor']}")
    assert [(row["value"], row["spent_usd"], row["calls"]) for row in rows] == [
        ("big", "0.060000", 3),
        ("small", "0.020000", 1),
    ]
    assert rows[0]["caps"] == [acme.get(own)]
    assert [(cap["override"], cap["spent_usd"]) for cap in rows[1]["caps"]] == [(False, "0.020000")]
    assert [cap["value"] for cap in acme.rows("/tags")] == [None, "big"]
    assert acme.rows("/caps") == []  # where a null key means the organization
    acme.do("DELETE", own)
    assert acme.rows("/tags/customer/values/big/caps")[0]["limit_usd"] == "0.020000"
    acme.do("DELETE", "/tags/customer/caps/day")
    assert (acme.rows("/tags"), served("small")) == ([], 4)


@pytest.mark.parametrize("text", ["a/b", "{x}", "100%", "a b+é?#", "caps"])
def test_any_name_and_value_can_be_capped(acme, text):
    cap = acme.do("PUT", f"/tags/{escaped(text)}/values/{escaped(text)}/caps/week", {"limit_usd": "1"})
    assert (cap["tag"], cap["value"]) == (text, text)
    assert acme.get(f"/tags/-/values/-/caps/week?name={escaped(text)}&value={escaped(text)}") == cap


def test_a_name_or_value_that_no_tag_could_have_is_refused(acme):
    for path, param in (f"/tags/{'n' * 65}", "name"), (f"/tags/n/values/{'v' * 257}", "value"):
        assert acme.request("PUT", f"{path}/caps/day", {"limit_usd": "1"}).refusal == (400, "invalid_value", param)
