"""How each mode holds a line, and how calls wait."""

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.scripted import run, usd, why


def quote(fixed, tokens):
    """Output costs $10 a million tokens."""
    return c.Quote(usd(fixed), usd(fixed), usd(10), tokens, min(tokens, 256))


def drain(ledger, verdicts, cost):
    """Serve all that is admitted or offered, until nothing is. Returns how many calls went upstream."""
    served = set()
    while ready := [
        v for v in map(ledger.now_of, verdicts) if v.outcome in ("admitted", "offered") and v.counter not in served
    ]:
        for verdict in ready:
            if verdict.outcome == "admitted" or ledger.follow(c.Confirm, verdict).outcome == "admitted":
                served.add(verdict.counter)
                ledger.settle(verdict, min(cost, verdict.hold / usd(1)))
    return len(served)


@pytest.mark.parametrize(("mode", "served"), [("line", 4), ("strict", 4), ("loose", 64)])
def test_64_parallel_calls_on_five_cents(ledger, mode, served):
    verdicts = [ledger.admit(run(budget=0.05, mode=mode), 0.0125) for _ in range(64)]
    assert drain(ledger, verdicts, 0.0125) == served
    assert (ledger.row().state, ledger.row().spent, ledger.row().held) == ("tripped", served * usd(0.0125), 0)
    assert [why(ledger.now_of(v)) for v in verdicts[served:]] == ["budget_exceeded run run"] * (64 - served)


def test_large_holds_with_small_costs_are_all_served(ledger):
    assert drain(ledger, [ledger.admit(run(), 0.48) for _ in range(20)], 0.0105) == 20
    assert (ledger.row().state, ledger.row().spent) == ("open", usd(0.21))


def test_strict_uses_nearly_all_of_its_budget_and_never_more(ledger):
    while "run.tripped" not in ledger.events():
        drain(ledger, [ledger.admit(run(mode="strict"), quote=quote(0.011, 1000)) for _ in range(64)], 0.0125)
    assert usd(0.95) <= ledger.row().spent <= usd(1)


@pytest.mark.parametrize(("budget", "limit"), [(0.02, 1000), (0.019999, 999), (0.01256, 256), (0.012559, None)])
def test_strict_lowers_the_output_limit_to_fit_and_trips_below_256(ledger, budget, limit):
    verdict = ledger.admit(run(budget=budget, mode="strict"), quote=quote(0.01, 1000))
    assert (verdict.output_limit, ledger.row().state) == (limit, "open" if limit else "tripped")


def test_strict_lowers_nothing_while_others_hold(ledger):
    first = ledger.admit(run(budget=0.025, mode="strict"), quote=quote(0.01, 1000))
    second = ledger.admit(run(), quote=quote(0.01, 1000))
    assert second.outcome == "queued"
    ledger.settle(first, 0.001)
    assert ledger.now_of(second).output_limit == 1000


def test_only_strict_refuses_a_call_with_no_ceiling_and_so_do_its_children(ledger):
    unbounded = c.Quote(1, unbounded="tools")
    assert why(ledger.admit(run("line"), quote=unbounded)) == "admitted"
    ledger.call(run("strict", mode="strict"))
    verdict = ledger.admit(run("child", mode="loose", parent_id="strict"), quote=unbounded)
    assert (verdict.code, verdict.detail, ledger.row("strict").state) == ("unbounded_request", "tools", "open")


def test_waiters_go_in_order_and_delay_no_other_run(ledger):
    holder, large, small = (ledger.admit(run(mode="strict"), hold) for hold in (0.6, 0.95, 0.1))
    assert [why(large), why(small), why(ledger.admit(run("sibling")))] == ["queued", "queued", "admitted"]
    ledger.settle(holder, 0)
    assert [why(ledger.now_of(large)), why(ledger.now_of(small))] == ["offered", "queued"]


@pytest.mark.parametrize("seconds", [0, 3])
def test_a_wait_that_runs_out_is_busy_and_trips_nothing(ledger, seconds):
    ledger.policy(max_wait_seconds=seconds)
    ledger.admit(run(), 1)
    waiter = ledger.admit(run(), 1)
    ledger.wait(seconds)
    assert (why(ledger.now_of(waiter)), ledger.row().state) == ("budget_busy", "open")


def test_a_run_stopped_between_offer_and_confirmation_refuses_the_call(ledger):
    holder, waiter = ledger.admit(run(), 1), ledger.admit(run(), 1)
    ledger.settle(holder, 0.1)
    ledger.change(c.Stop, run_id="r")
    assert (why(ledger.follow(c.Confirm, waiter)), ledger.row().held) == ("run_stopped", 0)
