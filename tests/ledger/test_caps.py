"""Keys' and organizations' caps, and the calendar they keep."""

import pytest

from runbreaker.ledger.caps.windows import window_end
from runbreaker.schemas import commands as c
from tests.ledger.scripted import ScriptedLedger, moment, run, usd, why


@pytest.mark.parametrize(
    ("zone", "window", "now", "end"),
    [
        ("UTC", "week", "2026-06-14T23:59:59Z", "2026-06-15T00:00Z"),
        ("UTC", "week", "2026-06-15T00:00Z", "2026-06-22T00:00Z"),
        ("UTC", "month", "2026-12-31T12:00Z", "2027-01-01T00:00Z"),
        ("UTC", "month", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("Asia/Kathmandu", "hour", "2026-06-10T10:00Z", "2026-06-10T10:15Z"),
        ("America/New_York", "day", "2026-03-08T05:00Z", "2026-03-09T04:00Z"),  # 23 hours
        ("America/New_York", "day", "2026-11-01T04:00Z", "2026-11-02T05:00Z"),  # 25 hours
        ("America/New_York", "hour", "2026-11-01T05:30Z", "2026-11-01T06:00Z"),  # the first 1:30
        ("America/New_York", "hour", "2026-11-01T06:30Z", "2026-11-01T07:00Z"),  # the second
        ("America/Santiago", "day", "2026-09-05T12:00Z", "2026-09-06T04:00Z"),  # no midnight
        ("Atlantic/Azores", "day", "2026-10-25T00:30Z", "2026-10-26T01:00Z"),  # between two midnights
    ],
)
def test_where_a_window_ends(zone, window, now, end):
    assert window_end(window, moment(now), zone) == moment(end)


def test_a_day_cap_clears_at_midnight_and_not_before_while_a_trip_does_not(ledger):
    ledger.cap("day", 0.021)
    ledger.call(run("tripped", 0.0105, ttl=86_400), 0.0105)
    ledger.call(run(ttl=86_400), 0.0105)
    outcomes = []
    for time in "2026-06-10T10:15Z", "2026-06-10T23:59:59Z", "2026-06-11T00:00Z":
        ledger.at(time)
        outcomes.append(why(ledger.call(run())))
    assert outcomes == ["budget_exceeded key day", "budget_exceeded key day", "admitted"]
    assert why(ledger.call(run("tripped"))) == "budget_exceeded run run"
    assert ledger.events().count("cap.reached") == 1


def test_the_run_is_named_first_then_the_key_then_the_organization(ledger):
    ledger.call(run(budget=0.5), 0.5)
    ledger.cap("hour", 0.5)
    ledger.cap("month", 0.5, key="")
    assert why(ledger.call(run())) == "budget_exceeded run run"
    assert why(ledger.call()) == "budget_exceeded key hour"
    assert why(ledger.call(key="other")) == "budget_exceeded org month"


def test_a_cap_of_zero_stops_all_but_a_free_model_and_raising_it_clears_it(ledger):
    ledger.cap("total", 0)
    assert why(ledger.call(run())) == "budget_exceeded key total"
    assert why(ledger.admit(run(), quote=c.Quote(0, free=True))) == "admitted"
    ledger.cap("total", 1)
    assert why(ledger.call(run())) == "admitted"


def test_a_shadow_records_what_it_would_refuse(ledger):
    ledger.cap("day", 0.02, armed=False)
    assert [why(ledger.call()) for _ in range(4)] == ["admitted"] * 4
    assert len(ledger.of_kind("would_refuse")) == 2
    assert [receipt.detail["armed"] for receipt in ledger.of_kind("cap_reached")] == ["false"]


def test_a_call_counts_in_the_window_of_its_admission_and_a_new_window_wakes_waiters():
    ledger = ScriptedLedger("2026-06-10T10:59:58Z")
    ledger.cap("hour", 1)
    ledger.cap("day", 10)
    early, waiter = ledger.admit(hold=1), ledger.admit(hold=1)
    assert [(row.held, row.waiting) for row in ledger.caps()] == [(usd(1), 1)] * 2
    ledger.wait(2)
    assert why(ledger.now_of(waiter)) == "offered"
    ledger.settle(early, 1)
    assert {row.cap.window: row.spent for row in ledger.caps()} == {"day": usd(1), "hour": 0}


def test_a_new_time_zone_keeps_the_spend_and_moves_the_reset(ledger):
    ledger.cap("day", 1)
    ledger.call(cost=1)
    ledger.policy(timezone="Asia/Tokyo")
    assert [(row.spent, row.resets_at) for row in ledger.caps()] == [(usd(1), moment("2026-06-10T15:00Z"))]


def test_a_key_that_was_idle_through_two_changes_of_zone_follows_both(ledger):
    ledger.cap("day", 1)
    ledger.call(cost=1)
    ledger.policy(timezone="America/Los_Angeles")
    ledger.at("2026-06-11T01:00Z")  # past midnight in UTC, which no longer counts
    ledger.policy(timezone="America/New_York")
    assert why(ledger.call()) == "budget_exceeded key day"


def test_a_waiter_with_no_run_goes_ahead_once_the_policy_lets_it_hold_less(newest):
    newest.policy(default_holds="limit")
    newest.cap("day", 1)
    _, waiter = (newest.admit(quote=c.Quote(usd(1), worst=usd(1), limited=usd(0.02))) for _ in range(2))
    newest.policy(default_holds="watched")
    assert (why(waiter), why(newest.now_of(waiter))) == ("queued", "offered")
