"""Mistakes with money stay small, and a member can always mend them."""

import pytest

from runbreaker.ledger.state.partition import MAX_TOTAL
from runbreaker.schemas import commands as c
from runbreaker.schemas.trips import trip_of
from tests.ledger.scripted import DAY, ORG, run, usd, why

ONCE = {"idempotency_key": "once", "request_hash": "body"}


def correct(ledger, verdict, cost):
    return ledger.change(c.Correct, call_id=verdict.call_id, cost=usd(cost)).error


def report(ledger, verdict, cost, hold=0, sender="dead"):
    progress = c.Progress(verdict.counter, usd(cost), "req_1", usd(hold))
    ledger.send(c.Heartbeat(1, verdict.counter, [verdict.counter], [progress]), sender=sender)


def test_a_tool_hold_above_a_whole_cap_is_refused_and_blocks_nobody(newest):
    newest.cap("day", 1)
    newest.cap("month", 1000, key="")
    verdict = newest.spend(c.Hold, 4000, c.RunTerms(), ttl=DAY)
    assert (why(verdict), verdict.detail, newest.events()) == ("budget_exceeded key day", "above_limit", [])
    assert why(newest.call(key="other")) == why(newest.spend(c.Hold, 1)) == "admitted"


def test_a_charge_and_its_correction_are_corrected(newest):
    newest.cap("month", 1000, key="")
    charge = newest.spend(c.Charge, 4000, c.RunTerms())
    assert why(newest.call(key="other")) == "budget_exceeded org month"
    newest.jump(8 * DAY)
    assert [correct(newest, charge, cost) for cost in (125, 0.125, 0.125)] == [""] * 3
    assert [(r.cost, r.spent_at) for r in newest.of_kind("corrected")] == [
        (usd(cost), newest.of_kind("charged")[0].recorded_at) for cost in (-3875, -124.875)
    ]
    assert why(newest.call(key="other")) == "admitted"


def test_a_live_tool_hold_is_listed_and_settled_but_a_call_under_way_is_not(newest):
    call, hold = newest.admit(run(), 0.1), newest.spend(c.Hold, 0.5, ttl=60)
    listed = newest.ask(c.ListHolds).holds
    assert [(row.kind, row.lapses_at) for row in listed] == [("call", 0), ("tool", newest.time + 60_000)]
    assert newest.ask(c.ListHolds, limit=1).more
    assert newest.ask(c.ListHolds, after=listed[0].ticket).holds == listed[1:]
    assert (correct(newest, hold, 0.2), correct(newest, call, 0)) == ("", "conflict")
    assert (newest.row().spent, newest.row().held, newest.of_kind("charged")[0].actor) == (usd(0.2), usd(0.1), "ada")


@pytest.mark.parametrize("others_hold", [False, True])
@pytest.mark.parametrize("kind", [c.Hold, c.Admit])
def test_a_sub_run_that_asks_too_much_of_a_strict_parent_is_refused_alone(newest, kind, others_hold):
    first = newest.admit(run("parent", 25, mode="strict"))
    if not others_hold:
        newest.settle(first, 0.01)
    child = run("child", 0.1, parent_id="parent")
    verdict = newest.spend(kind, 30, child) if kind is c.Hold else newest.admit(child, 30)
    reason, state = ("above_limit", "open") if kind is c.Hold else ("no_room", "tripped")
    assert (why(verdict), verdict.detail, verdict.needed) == ("budget_exceeded run run", reason, usd(30))
    assert (newest.row("child").state, why(newest.call(run("parent", 25)))) == (state, "admitted")


def test_a_repeat_is_a_go_ahead_only_while_its_hold_is_live_and_its_run_open(newest):
    hold = newest.spend(c.Hold, 0.1, **ONCE)
    assert newest.spend(c.Hold, 0.1, **ONCE).call_id == hold.call_id
    newest.ask(c.SettleHold, key_id="k", hold_id=hold.call_id, bill=c.Bill(usd(0.1)))
    assert why(newest.spend(c.Hold, 0.1, **ONCE)) == "hold_settled"
    newest.change(c.Stop, run_id="r")
    assert (why(newest.spend(c.Hold, 0.1, **ONCE)), newest.row().spent) == ("run_stopped", usd(0.1))


def test_what_a_dead_edge_left_is_correctable_for_as_long_as_it_blocks(newest):
    newest.cap("total", 1)
    lost = newest.admit(None, 1, sender="dead")
    newest.wait(40)
    newest.jump(400 * DAY)
    assert why(newest.call()) == "budget_unverifiable"
    assert (correct(newest, lost, 0.01), why(newest.call())) == ("", "admitted")
    newest.jump(31 * DAY)
    assert not [key for key in newest.store.tables["memos"] if key.startswith(b"booking")]


@pytest.mark.parametrize(("mode", "cost"), [("line", 0.04), ("strict", 0.9)])
def test_a_lost_call_costs_its_last_estimate_and_is_announced(newest, mode, cost):
    report(newest, newest.admit(run(mode=mode), 0.9, sender="dead", provider="anthropic"), 0.04)
    newest.wait(40)
    served, event = newest.of_kind("served", "edge_lost")
    assert (served.cost, served.provider, served.provider_request_id) == (usd(cost), "anthropic", "req_1")
    assert (trip_of(event).type, trip_of(event).spent_nanos, newest.row().held) == ("edge.lost", usd(cost), 0)


def test_a_stream_that_passes_its_hold_makes_others_wait(newest):
    report(newest, newest.admit(run(), 0.1), 1.2, hold=1, sender="edge")
    assert (newest.row().held, why(newest.admit(run(), 1))) == (usd(1), "queued")


def test_an_unpriced_model_is_receipted_each_time_and_announced_daily(newest):
    for model, days in ("a", 0), ("a", 0), ("b", 1), ("a", 0):
        assert why(newest.admit(run(), quote=c.Quote(0, unpriced=True), model=model)) == "model_not_priced"
        newest.jump(days * DAY)
    assert [(r.model, r.run_id, bool(r.event)) for r in newest.of_kind("refused", "opened")] == [
        (model, "r", event) for model, event in zip("aaba", (True, False, True, True), strict=True)
    ]


def test_a_batch_must_fit_whole_and_is_listed_until_it_is_settled(newest):
    refused = newest.admit(run(budget=0.05, mode="loose"), 5, batch=True)
    assert (why(refused), newest.row().state) == ("batch_too_large run run", "open")
    newest.follow(c.Defer, newest.admit(run(), 0.04, batch=True), response_id="b", ttl=1, batch="note")
    newest.wait(40)
    assert (newest.directory.orgs[ORG].batches["b"].note, newest.row().held) == ("note", usd(0.04))
    for _ in range(2):
        newest.ask(c.SettleHold, key_id="k", response_id="b", bill=c.Bill(usd(0.01)))
    assert (newest.directory.orgs[ORG].batches, newest.row().spent, newest.row().held) == ({}, usd(0.01), 0)


def test_what_is_stored_is_owned_until_it_is_forgotten_or_lapses(newest):
    newest.ask(c.Own, names=["file", "deleted"])
    newest.ask(c.Own, names=["response"], lapses=True)
    newest.ask(c.Own, names=["deleted"], forget=True)
    names = ["file", "deleted", "response", "another"]
    assert newest.ask(c.LookUp, names=names).names == ["file", "response"]
    newest.jump(31 * DAY)
    assert newest.ask(c.LookUp, names=names).names == ["file"]


def test_a_batch_whose_hold_would_pass_64_bits_is_refused_with_a_figure_that_fits(newest):
    vast = c.Quote(1, 1, output_rate=10**18, output_limit=10**12)
    refused = newest.admit(run(mode="strict"), quote=vast, batch=True)
    assert (why(refused), refused.needed) == ("batch_too_large run run", MAX_TOTAL)
