"""A run's budget, its children, and the ways it closes."""

import pytest

from runbreaker.schemas import commands as c
from runbreaker.schemas.directory import KeyEntry
from tests.ledger.desk import DAY, ORG, run, usd, why


def terms_of(verdict):
    return verdict.run_budget / usd(1), verdict.clamp_reason


def test_a_trip_is_for_good_and_is_announced_once(desk):
    desk.call(run(budget=0.01))
    desk.jump(2 * DAY)
    desk.change(c.Approve, run_id="r", budget=usd(100))
    assert [why(desk.call(run(budget=20))) for _ in range(2)] == ["budget_exceeded run run"] * 2
    assert desk.events() == ["run.tripped", "run.refused"]
    assert why(desk.call(run("sibling"))) == "admitted"


def test_a_budget_of_zero_is_at_its_line(desk):
    assert why(desk.call(run(budget=0))) == "budget_exceeded run run"


def test_only_the_opening_key_lowers_a_budget_and_nobody_raises_it(desk):
    desk.call(run(budget=1), 0.3)
    assert terms_of(desk.call(run(budget=2))) == (1, "already_open")
    assert terms_of(desk.call(run(budget=0.1), key="other")) == (1, "")
    assert terms_of(desk.call(run(budget=0.5))) == (0.5, "")
    assert why(desk.call(run(budget=0.2))) == "budget_exceeded run run"


def test_too_large_a_budget_is_lowered_to_the_least_limit(desk):
    assert terms_of(desk.call(run("a", 100))) == (25, "policy_max")
    assert terms_of(desk.call(run("b", None))) == (25, "")
    desk.cap("total", 9, key="")
    desk.cap("total", 1, armed=False)
    desk.cap("day", 1)
    assert terms_of(desk.call(run("c", 100))) == (9, "org_cap")
    desk.cap("total", 7)
    assert terms_of(desk.call(run("d", 100))) == (7, "key_cap")
    desk.call(run("e", 2))
    assert terms_of(desk.call(run("f", 100, parent_id="e"))) == (2, "parent_run")


def test_an_approval_works_before_the_opening_and_after_it(desk):
    desk.change(c.Approve, run_id="early", budget=usd(60))
    assert terms_of(desk.call(run("early", 100))) == (60, "policy_max")
    desk.admit(run("late", 40), 25)
    waiter = desk.admit(run("late", 40))
    desk.change(c.Approve, run_id="late", budget=usd(60))
    assert (why(desk.now_of(waiter)), desk.row("late").budget) == ("offered", usd(40))


def test_children_count_against_their_parent_and_are_refused_as_it_is(desk):
    desk.call(run("parent", 0.1), 0.02)
    desk.call(run("old", parent_id="parent"), 0.04)
    desk.call(run("spender", parent_id="parent"), 0.04)
    parent = desk.row("parent")
    assert (parent.state, parent.spent, parent.own_spent) == ("tripped", usd(0.1), usd(0.02))
    for child in "old", "new":
        assert why(desk.call(run(child, parent_id="parent"))) == "budget_exceeded run run"
    assert [receipt.detail.get("parent_id") for receipt in desk.of_kind("opened")] == [None, *["parent"] * 3]


def test_a_parent_must_exist_and_eight_levels_is_the_most(desk):
    assert why(desk.call(run("self", parent_id="self"))) == "invalid_run_parent"
    levels = [why(desk.call(run(str(n), parent_id=str(n - 1) if n else ""))) for n in range(9)]
    assert levels == ["admitted"] * 8 + ["invalid_run_parent"]


@pytest.mark.parametrize(("on_expiry", "then"), [("refuse", "run_expired"), ("observe", "admitted")])
def test_a_run_expires_on_time_with_no_traffic(desk, on_expiry, then):
    desk.policy(on_expiry=on_expiry)
    desk.call(run(ttl=60))
    assert not desk.jump(59).receipts
    assert [receipt.event for receipt in desk.jump(1).receipts] == ["run.expired"]
    assert why(desk.call(run(ttl=600))) == then


def test_a_mass_expiry_is_spread_over_records_but_admits_nothing_late(desk):
    desk.send(*(desk.command(c.Check, key_id="k", run=run(f"r{n:04}", ttl=60)) for n in range(2500)))
    desk.time += 60_000
    assert why(desk.call(run("r2499"))) == "run_expired"
    assert len(desk.of_kind("expired")) == 1001
    desk.wait(2)
    assert len(desk.of_kind("expired")) == 2500


def test_only_its_own_key_finishes_a_run_and_late_spend_still_counts(desk):
    call = desk.admit(run())
    assert desk.ask(c.Finish, key_id="other", run_id="r").error == "forbidden"
    assert desk.ask(c.Finish, key_id="k", run_id="r").runs[0].state == "finished"
    desk.settle(call, 2)
    assert (why(desk.call(run())), desk.row().state, desk.row().spent) == ("run_stopped", "finished", usd(2))


def test_each_warning_comes_once(desk):
    desk.policy(warn_at=[900_000, 500_000])
    for _ in range(9):
        desk.call(run(), 0.1)
    assert [receipt.run_spent for receipt in desk.of_kind("warned")] == [usd(0.5), usd(0.9)]


def test_tags_are_merged_and_come_out_the_same_after_a_restore(desk):
    desk.change(c.CreateKey, key=KeyEntry(ORG, "tagged", "", "", tags={"z": "key", "team": "key"}))
    desk.call(run(), key="tagged", tags={"y": "run", "x": "run", "team": "run"})
    desk.call(run(), key="tagged", tags={"x": "call", "a": "call", "z": "call"})
    desk.change(c.RevokeKey, key_id="tagged")
    assert desk.of_kind("served")[-1].tags == {"a": "call", "team": "key", "x": "call", "y": "run", "z": "key"}
