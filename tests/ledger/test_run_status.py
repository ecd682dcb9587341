"""What a run says of itself: that it is idle, that it ended with its parent, and what held it back."""

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.scripted import DAY, run, usd, why

CHILD = run("child", parent_id="r", ttl=60)


def close(ledger, ending):
    if ending == "finished":
        ledger.ask(c.Finish, key_id="k", run_id="r")
    elif ending == "stopped":
        ledger.change(c.Stop, run_id="r")
    else:
        ledger.spend(c.Charge, 1)


@pytest.mark.parametrize("ageless", [True, False], ids=["no TTL", "a TTL that is only observed"])
def test_a_run_is_idle_after_a_day_with_no_call_and_goes_on_with_its_spend(newest, ageless):
    newest.policy(on_expiry="observe")
    terms = run(ageless=ageless)
    newest.call(terms, 0.25)
    newest.jump(DAY - 100)
    newest.call(run("child", parent_id="r"), 0.25, step=c.Step(1, 1, 1))
    newest.jump(DAY - 1)
    assert newest.row().idle_at == 0
    assert [row.idle_at for row in newest.jump(1).runs if row.id == "r"] == [newest.time]
    newest.jump(40 * DAY)
    assert why(newest.call(terms, 0.25)) == "admitted"
    row = newest.row()
    assert (row.state, row.idle_at, row.spent) == ("open", 0, usd(0.75))
    assert [receipt.run_id for receipt in newest.of_kind("idle")].count("r") == 1


def test_a_run_falls_idle_though_no_command_comes(newest):
    newest.call(run(ageless=True))
    assert newest.next_due() == newest.time + DAY * 1000
    newest.jump(DAY)
    assert (newest.row().idle_at, newest.next_due()) == (newest.time, None)


@pytest.mark.parametrize("on_expiry", ["refuse", "observe"])
@pytest.mark.parametrize(
    ("ending", "refusal"),
    [("finished", "run_stopped"), ("stopped", "run_stopped"), ("tripped", "budget_exceeded run run")],
)
def test_a_sub_run_that_ended_with_its_parent_never_expires(newest, on_expiry, ending, refusal):
    newest.policy(on_expiry=on_expiry)
    below = run("grandchild", parent_id="child", ageless=True)
    for terms in run(), CHILD, below:
        newest.call(terms)
    close(newest, ending)
    events = newest.events()
    newest.jump(61)
    assert (newest.row("child").state, newest.row("child").code) == (ending, "parent_closed")
    newest.jump(DAY)
    assert (newest.row("grandchild").state, newest.events()) == (ending, events)
    assert (why(newest.call(below)), newest.of_kind("refused")[0].detail["ancestor"]) == (refusal, "r")


def test_only_the_parent_expires_when_both_are_due_at_once(newest):
    newest.call(run(ttl=60))
    newest.call(CHILD)
    newest.jump(60)
    assert [receipt.run_id for receipt in newest.of_kind("expired")] == ["r"]


def test_a_sub_run_of_a_closed_parent_does_not_ask_for_a_raise(newest):
    newest.call(run())
    late = newest.admit(run("child", 0.1, parent_id="r", at_line="pause"), 0.1)
    close(newest, "finished")
    newest.settle(late, 0.1)
    assert (newest.events(), newest.row("child").state) == ([], "finished")


def test_a_run_counts_the_replies_that_strict_cut_short_below_it(newest):
    newest.call(run(mode="strict"))
    newest.settle(newest.admit(CHILD), 0.01, code="output_limited")
    late = newest.admit(run())
    newest.wait(40)
    newest.settle(late, 0.01, code="output_limited")
    assert (newest.row().output_limited, newest.row("child").output_limited) == (2, 1)


def test_a_run_names_the_cap_that_holds_it_back_until_a_call_goes_ahead(newest):
    newest.cap("day", 0.01)
    newest.call(run())
    newest.call(CHILD)
    assert [(row.refusals, row.blocked_by) for row in (newest.row(), newest.row("child"))] == [(1, "key day")] * 2
    newest.cap("day", 1)
    newest.call(run())
    assert (newest.row().refusals, newest.row().blocked_by) == (1, "")


def test_a_sub_runs_own_line_holds_back_no_run_above_it(newest):
    newest.call(run())
    for _ in range(2):
        newest.call(run("child", 0.01, parent_id="r"))
    rows = newest.row(), newest.row("child")
    assert [(row.refusals, row.blocked_by, row.tripped_sub_runs) for row in rows] == [(0, "", 1), (1, "run", 0)]


@pytest.mark.parametrize(
    ("limit", "code", "counted"),
    [
        ("child", "cut", [(0, ""), (1, "run")]),
        ("parent", "cut", [(1, "run")] * 2),
        ("cap", "cut", [(1, "key day")] * 2),
        ("parent", "", [(0, "")] * 2),
    ],
    ids=["its own line", "its parent's", "a cap", "a cut that came too late"],
)
def test_a_cut_counts_as_a_refusal_on_the_runs_under_its_limit(newest, limit, code, counted):
    newest.cap("day", 1 if limit == "cap" else 9)
    newest.call(run(budget=1.25 if limit == "parent" else 9), 0.25)
    child = run("child", 1 if limit == "child" else 9, parent_id="r")
    _, second = (newest.admit(child, quote=c.Quote(usd(2), worst=usd(2), opening=usd(0.02))) for _ in range(2))
    newest.send(c.Heartbeat(1, 0, [second.counter], [c.Progress(second.counter, 0, spent=usd(1))]))
    assert newest.now_of(second).cut
    newest.settle(second, 0.5, code=code)
    assert [(row.refusals, row.blocked_by) for row in (newest.row(), newest.row("child"))] == counted
