"""How each mode holds a line, and how calls wait."""

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.desk import run, usd, why


def quote(fixed, tokens):
    """Output costs $10 a million tokens."""
    return c.Quote(usd(fixed), usd(fixed), usd(10), tokens, min(tokens, 256))


def drain(desk, verdicts, cost):
    """Serve all that is admitted or offered, until nothing is. Returns how many calls went upstream."""
    served = set()
    while ready := [
        v for v in map(desk.now_of, verdicts) if v.outcome in ("admitted", "offered") and v.counter not in served
    ]:
        for verdict in ready:
            if verdict.outcome == "admitted" or desk.follow(c.Confirm, verdict).outcome == "admitted":
                served.add(verdict.counter)
                desk.settle(verdict, min(cost, verdict.hold / usd(1)))
    return len(served)


@pytest.mark.parametrize(("mode", "served"), [("line", 4), ("strict", 4), ("loose", 64)])
def test_64_parallel_calls_on_five_cents(desk, mode, served):
    verdicts = [desk.admit(run(budget=0.05, mode=mode), 0.0125) for _ in range(64)]
    assert drain(desk, verdicts, 0.0125) == served
    assert (desk.row().state, desk.row().spent, desk.row().held) == ("tripped", served * usd(0.0125), 0)
    assert [why(desk.now_of(v)) for v in verdicts[served:]] == ["budget_exceeded run run"] * (64 - served)


def test_large_holds_with_small_costs_are_all_served(desk):
    assert drain(desk, [desk.admit(run(), 0.48) for _ in range(20)], 0.0105) == 20
    assert (desk.row().state, desk.row().spent) == ("open", usd(0.21))


def test_strict_uses_nearly_all_of_its_budget_and_never_more(desk):
    while "run.tripped" not in desk.events():
        drain(desk, [desk.admit(run(mode="strict"), quote=quote(0.011, 1000)) for _ in range(64)], 0.0125)
    assert usd(0.95) <= desk.row().spent <= usd(1)


@pytest.mark.parametrize(("budget", "limit"), [(0.02, 1000), (0.019999, 999), (0.01256, 256), (0.012559, None)])
def test_strict_lowers_the_output_limit_to_fit_and_trips_below_256(desk, budget, limit):
    verdict = desk.admit(run(budget=budget, mode="strict"), quote=quote(0.01, 1000))
    assert (verdict.output_limit, desk.row().state) == (limit, "open" if limit else "tripped")


def test_strict_lowers_nothing_while_others_hold(desk):
    first = desk.admit(run(budget=0.025, mode="strict"), quote=quote(0.01, 1000))
    second = desk.admit(run(), quote=quote(0.01, 1000))
    assert second.outcome == "queued"
    desk.settle(first, 0.001)
    assert desk.now_of(second).output_limit == 1000


def test_only_strict_refuses_a_call_with_no_ceiling_and_so_do_its_children(desk):
    unbounded = c.Quote(1, unbounded="tools")
    assert why(desk.admit(run("line"), quote=unbounded)) == "admitted"
    desk.call(run("strict", mode="strict"))
    verdict = desk.admit(run("child", mode="loose", parent_id="strict"), quote=unbounded)
    assert (verdict.code, verdict.detail, desk.row("strict").state) == ("unbounded_request", "tools", "open")


def test_waiters_go_in_order_and_delay_no_other_run(desk):
    holder, large, small = (desk.admit(run(mode="strict"), hold) for hold in (0.6, 0.95, 0.1))
    assert [why(large), why(small), why(desk.admit(run("sibling")))] == ["queued", "queued", "admitted"]
    desk.settle(holder, 0)
    assert [why(desk.now_of(large)), why(desk.now_of(small))] == ["offered", "queued"]


@pytest.mark.parametrize("seconds", [0, 3])
def test_a_wait_that_runs_out_is_busy_and_trips_nothing(desk, seconds):
    desk.policy(max_wait_seconds=seconds)
    desk.admit(run(), 1)
    waiter = desk.admit(run())
    desk.wait(seconds)
    assert (why(desk.now_of(waiter)), desk.row().state) == ("budget_busy", "open")


def test_a_run_stopped_between_offer_and_confirmation_refuses_the_call(desk):
    holder, waiter = desk.admit(run(), 1), desk.admit(run())
    desk.settle(holder, 0.1)
    desk.change(c.Stop, run_id="r")
    assert (why(desk.follow(c.Confirm, waiter)), desk.row().held) == ("run_stopped", 0)
