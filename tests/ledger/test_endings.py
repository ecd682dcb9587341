"""Settlements, tool holds and charges, when commands repeat, come late or never come."""

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.desk import DAY, ORG, Desk, run, usd, why

ONCE = {"idempotency_key": "once", "request_hash": "body"}


def money(desk):
    return [(r.kind, r.cost / usd(1), r.estimated) for r in desk.of_kind("served", "charged", "corrected")]


def settle_hold(desk, cost, key="k", **name):
    return desk.ask(c.SettleHold, key_id=key, bill=c.Bill(usd(cost)), **name).error


def test_repeats_have_no_effect_before_a_heartbeat_or_after(desk):
    admit = desk.command(c.Admit, key_id="k", run=run(), quote=c.Quote(usd(0.5)))
    settle = c.Settle(counter=admit.counter, org_id=ORG, key_id="k", bill=c.Bill(usd(0.1)))
    desk.send(admit, admit, settle, settle, admit, c.Heartbeat(1, admit.counter), admit, settle)
    desk.wait(40)
    desk.send(admit, settle)
    assert (money(desk), desk.row().held) == ([("served", 0.1, False)], 0)


def test_an_ending_may_overtake_its_request(desk):
    started = desk.command(c.Admit, key_id="k", quote=c.Quote(usd(0.5)), started=True)
    withdrawn = desk.command(c.Admit, key_id="k", run=run(), quote=c.Quote(usd(0.5)))
    desk.settle(started, 0.1)
    desk.send(c.Cancel(counter=withdrawn.counter, org_id=ORG), withdrawn, started)
    desk.wait(40)
    assert money(desk) == [("served", 0.1, False)]


def test_a_dead_edge_costs_its_holds_but_trips_nothing_until_they_are_corrected(desk):
    lost = desk.admit(run(), 1, sender="dead")
    desk.admit(run(), 1, sender="dead")
    desk.wait(40)
    assert money(desk) == [("served", 1, True)]
    assert (why(desk.call(run())), desk.row().state, desk.row().held) == ("budget_unverifiable", "open", 0)
    desk.change(c.Correct, call_id=lost.call_id, cost=usd(0.25))
    assert (money(desk)[1:], why(desk.call(run()))) == ([("corrected", -0.75, False)], "admitted")
    assert desk.change(c.Correct, call_id=lost.call_id, cost=0).error == "conflict"


def test_the_true_bill_corrects_a_lapse_once(desk):
    paused = desk.admit(run(), 0.5)
    desk.wait(40)
    desk.settle(paused, 0.1)
    desk.settle(paused, 0.1)
    assert money(desk) == [("served", 0.5, True), ("corrected", -0.4, False)]


def test_an_outage_of_the_log_lapses_nothing(desk):
    desk.admit(run(), 0.1)
    desk.spend(c.Hold, 0.1, ttl=10)
    desk.jump(600)
    assert (money(desk), desk.row().held) == ([], usd(0.2))


def test_a_tool_hold_is_settled_once_by_its_own_key(desk):
    hold = desk.spend(c.Hold, 0.5).call_id
    errors = [
        settle_hold(desk, cost, key, hold_id=hold) for cost, key in [(0, "other"), (0.2, "k"), (0.2, "k"), (0, "k")]
    ]
    assert (errors, money(desk)) == (["not_found", "", "", "conflict"], [("charged", 0.2, False)])


def test_a_forgotten_tool_hold_is_an_estimate_that_can_trip(desk):
    hold = desk.spend(c.Hold, 1, ttl=5).call_id
    desk.wait(5)
    settle_hold(desk, 0.2, hold_id=hold)
    assert (money(desk), desk.row().state) == ([("charged", 1, True), ("corrected", -0.8, False)], "tripped")


@pytest.mark.parametrize("seconds", [0, 3])
def test_a_hold_that_nobody_was_told_of_is_free_even_after_its_ttl(desk, seconds):
    hold = desk.spend(c.Hold, 0.5, ttl=1, **ONCE)
    desk.wait(seconds)
    desk.follow(c.Cancel, hold)
    assert (desk.row().spent, desk.row().held) == (0, 0)
    assert desk.spend(c.Hold, 0.5, ttl=1, **ONCE).call_id != hold.call_id


@pytest.mark.parametrize("seconds", [0, 3])
def test_a_hold_that_a_retry_was_told_of_outlives_the_first_try(desk, seconds):
    hold = desk.spend(c.Hold, 0.5, ttl=1, **ONCE)
    desk.wait(seconds)
    assert desk.spend(c.Hold, 0.5, ttl=1, sender="another", **ONCE).call_id == hold.call_id
    desk.follow(c.Cancel, hold)
    assert desk.row().spent + desk.row().held == usd(0.5)


def test_an_idempotency_key_lasts_a_day_for_one_key_and_one_body(desk):
    for _ in range(2):
        assert why(desk.spend(c.Charge, 2, **ONCE)) == "admitted"
    assert why(desk.spend(c.Charge, 3, idempotency_key="once", request_hash="another")) == "idempotency_conflict"
    assert desk.row().spent == usd(2)
    desk.spend(c.Charge, 2, key="other", **ONCE)
    desk.jump(DAY)
    desk.spend(c.Charge, 2, **ONCE)
    assert desk.row().spent == usd(6)


def test_a_background_response_outlives_its_edge_and_is_charged_once(desk):
    desk.follow(c.Defer, desk.admit(run(), 0.5), response_id="resp_1", ttl=600)
    desk.wait(40)
    assert [settle_hold(desk, 0.1, response_id="resp_1") for _ in range(2)] == ["", ""]
    assert money(desk) == [("served", 0.1, False)]


def test_a_repeat_from_a_forgotten_sender_does_not_disturb_its_live_hold():
    desk = Desk(audited=False)
    hold = desk.command(c.Hold, key_id="k", run=run(), amount=usd(0.5), ttl=60)
    desk.send(hold)
    desk.wait(40)
    desk.jump(31 * DAY)
    desk.send(c.Admit(counter=hold.counter, org_id=ORG, key_id="k", quote=c.Quote(1)))
    desk.settle(hold, 0.1)
    desk.wait(40)
    assert (money(desk), desk.row().held) == ([("charged", 0.5, True)], 0)


def test_what_is_kept_for_a_time_is_then_removed_from_the_store(desk):
    desk.spend(c.Hold, 0.1, ttl=1, **ONCE)
    desk.follow(c.Defer, desk.admit(run()), response_id="resp_1", ttl=1)
    desk.wait(40)
    assert desk.store.tables["memos"]
    desk.jump(32 * DAY)
    assert not desk.store.tables["memos"]
    assert len(desk.store.tables["live"]) == 1  # the partition's place in the log
