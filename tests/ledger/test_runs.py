"""A run's budget, its children, and the ways it closes."""

import pytest

from runbreaker.schemas import commands as c
from runbreaker.schemas.directory import KeyEntry
from tests.ledger.scripted import DAY, ORG, ScriptedLedger, run, usd, why


def terms_of(verdict):
    return verdict.run_budget / usd(1), verdict.clamp_reason


def test_a_trip_is_for_good_and_is_announced_once(ledger):
    ledger.call(run(budget=0.01))
    ledger.jump(2 * DAY)
    ledger.change(c.Approve, run_id="r", budget=usd(100))
    assert [why(ledger.call(run(budget=20))) for _ in range(2)] == ["budget_exceeded run run"] * 2
    assert ledger.events() == ["run.tripped", "run.refused"]
    assert why(ledger.call(run("sibling"))) == "admitted"


def test_a_budget_of_zero_is_at_its_line(ledger):
    assert why(ledger.call(run(budget=0))) == "budget_exceeded run run"


def test_only_the_opening_key_lowers_a_budget_and_nobody_raises_it(ledger):
    ledger.call(run(budget=1), 0.3)
    assert terms_of(ledger.call(run(budget=2))) == (1, "already_open")
    assert terms_of(ledger.call(run(budget=0.1), key="other")) == (1, "")
    assert terms_of(ledger.call(run(budget=0.5))) == (0.5, "")
    assert why(ledger.call(run(budget=0.2))) == "budget_exceeded run run"


def test_too_large_a_budget_is_lowered_to_the_least_limit(ledger):
    assert terms_of(ledger.call(run("a", 100))) == (25, "policy_max")
    assert terms_of(ledger.call(run("b", None))) == (25, "")
    ledger.cap("total", 9, key="")
    ledger.cap("total", 1, armed=False)
    ledger.cap("day", 1)
    assert terms_of(ledger.call(run("c", 100))) == (9, "org_cap")
    ledger.cap("total", 7)
    assert terms_of(ledger.call(run("d", 100))) == (7, "key_cap")
    ledger.call(run("e", 2))
    assert terms_of(ledger.call(run("f", 100, parent_id="e"))) == (2, "parent_run")


def test_an_approval_works_before_the_opening_and_after_it(ledger):
    ledger.change(c.Approve, run_id="early", budget=usd(60))
    assert terms_of(ledger.call(run("early", 100))) == (60, "policy_max")
    ledger.admit(run("late", 40), 25)
    waiter = ledger.admit(run("late", 40), 25)
    ledger.change(c.Approve, run_id="late", budget=usd(60))
    assert (why(ledger.now_of(waiter)), ledger.row("late").budget) == ("offered", usd(40))


def test_children_count_against_their_parent_and_are_refused_as_it_is(ledger):
    ledger.call(run("parent", 0.1), 0.02)
    ledger.call(run("old", parent_id="parent"), 0.04)
    ledger.call(run("spender", parent_id="parent"), 0.04)
    parent = ledger.row("parent")
    assert (parent.state, parent.spent, parent.own_spent) == ("tripped", usd(0.1), usd(0.02))
    for child in "old", "new":
        assert why(ledger.call(run(child, parent_id="parent"))) == "budget_exceeded run run"
    assert [receipt.detail.get("parent_id") for receipt in ledger.of_kind("opened")] == [None, *["parent"] * 3]


def test_a_parent_must_exist_and_eight_levels_is_the_most(ledger):
    assert why(ledger.call(run("self", parent_id="self"))) == "invalid_run_parent"
    levels = [why(ledger.call(run(str(n), parent_id=str(n - 1) if n else ""))) for n in range(9)]
    assert levels == ["admitted"] * 8 + ["invalid_run_parent"]


@pytest.mark.parametrize(("on_expiry", "then"), [("refuse", "run_expired"), ("observe", "admitted")])
def test_a_run_expires_on_time_with_no_traffic(ledger, on_expiry, then):
    ledger.policy(on_expiry=on_expiry)
    ledger.call(run(ttl=60))
    assert not ledger.jump(59).receipts
    assert [receipt.event for receipt in ledger.jump(1).receipts] == ["run.expired"]
    assert why(ledger.call(run(ttl=600))) == then


def test_a_mass_expiry_is_spread_over_records_but_admits_nothing_late(ledger):
    ledger.send(*(ledger.command(c.Check, key_id="k", run=run(f"r{n:04}", ttl=60)) for n in range(2500)))
    ledger.time += 60_000
    assert why(ledger.call(run("r2499"))) == "run_expired"
    assert len(ledger.of_kind("expired")) == 1001
    ledger.wait(2)
    assert len(ledger.of_kind("expired")) == 2500


def test_only_its_own_key_finishes_a_run_and_late_spend_still_counts(ledger):
    call = ledger.admit(run())
    assert ledger.ask(c.Finish, key_id="other", run_id="r").error == "forbidden"
    assert ledger.ask(c.Finish, key_id="k", run_id="r").runs[0].state == "finished"
    ledger.settle(call, 2)
    assert (why(ledger.call(run())), ledger.row().state, ledger.row().spent) == ("run_stopped", "finished", usd(2))


def test_refusals_that_an_edge_made_are_counted_in_one_receipt(newest):
    newest.call(run(), 1)
    newest.call(run("child", parent_id="r"))
    newest.call(run("open"))
    errors = [newest.ask(c.CountRefusals, key_id="k", run_id=each, count=900).error for each in ("child", "open")]
    last = newest.of_kind("refused")[-1]
    assert (errors, last.code, last.detail["count"], newest.row().refusals) == (
        ["", "not_found"],
        "budget_exceeded",
        "900",
        901,
    )


def test_a_refusal_counts_up_to_the_outermost_closed_run(newest):
    newest.call(run("open", 5), 0)
    newest.call(run(parent_id="open"), 0)
    for _ in range(2):
        newest.call(run("child", None, parent_id="r"), 1)
    assert [newest.row(each).refusals for each in ("child", "r", "open")] == [1, 1, 0]


def test_a_late_charge_counts_on_a_shrunk_run_its_ancestors_and_its_tags(newest):
    newest.call(run(), 0.25, tags={"team": "ads"})
    newest.call(run("child", parent_id="r"), 0.25)
    for run_id in "child", "r":
        newest.change(c.Stop, run_id=run_id)
    newest.ask(c.Shrink, run_ids=["r", "child"])
    newest.spend(c.Charge, 1, run("child"))
    assert (newest.row().spent, newest.row("child").spent) == (usd(1.5), usd(1.25))
    assert (newest.of_kind("charged")[0].tags, why(newest.call(run("child")))) == ({"team": "ads"}, "run_stopped")


def test_a_run_that_level_2_shrank_is_small_and_stays_closed():
    ledger = ScriptedLedger(level=2)
    ledger.call(run(), 1, tags={"team": "x" * 200})
    ledger.call(run("open"))
    ledger.call(run("under_open", parent_id="open"))
    ledger.change(c.Stop, run_id="under_open")
    ledger.ask(c.Shrink, run_ids=["r", "open", "under_open", "unknown"])
    assert [len(row) < 50 for row in ledger.store.tables["runs"].values()] == [True, False, False]
    ledger.adopt()
    ledger.spend(c.Charge, 1)
    assert {why(ledger.call(terms)) for terms in (run(budget=20), run("new", parent_id="r"))} == {
        "budget_exceeded run run"
    }
    assert (ledger.row().state, ledger.row().spent, why(ledger.call(run("open")))) == ("tripped", usd(1), "admitted")


def test_each_warning_comes_once(ledger):
    ledger.policy(warn_at=[900_000, 500_000])
    for _ in range(9):
        ledger.call(run(), 0.1)
    assert [receipt.run_spent for receipt in ledger.of_kind("warned")] == [usd(0.5), usd(0.9)]


def test_tags_are_merged_and_come_out_the_same_after_a_restore(ledger):
    ledger.change(c.CreateKey, key=KeyEntry(ORG, "tagged", "", "", tags={"z": "key", "team": "key"}))
    ledger.call(run(), key="tagged", tags={"y": "run", "x": "run", "team": "run"})
    ledger.call(run(), key="tagged", tags={"x": "call", "a": "call", "z": "call"})
    ledger.change(c.RevokeKey, key_id="tagged")
    assert ledger.of_kind("served")[-1].tags == {"a": "call", "team": "key", "x": "call", "y": "run", "z": "key"}
