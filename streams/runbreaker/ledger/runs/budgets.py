"""A run's budget: what clamps it, and its changes."""

from typing import Final

from runbreaker.ledger.runs import followers, lifecycle
from runbreaker.ledger.state.names import named, run_scope
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Key, Org, Run
from runbreaker.schemas.fields import WHOLE
from runbreaker.schemas.receipts import BudgetChanged

MAX_RISEN: Final = 100  # followers for one record, so that a raise delays no call for long

Bound = tuple[int, str]  # an amount, and the reason to give if it is the least


def clamp(org: Org, key: Key, parent: Run | None, declared: int, approved: int, *, exactly: bool = False) -> Bound:
    """With `exactly`, the approved amount is the most, even where the threshold is higher."""
    allowed = approved if exactly else max(org.entry.policy.self_declare_threshold, approved)
    return min((declared, ""), (allowed, "policy_max"), *_upper_bounds(org, key, parent), key=lambda limit: limit[0])


def upper_bound(state: State, org: Org, run: Run) -> Bound | None:
    """The most that even an Admin can give the run."""
    return min(_upper_bounds(org, *_key_and_parent(state, run)), key=lambda limit: limit[0], default=None)


def clamp_reason(run: Run, declared: int | None) -> str:
    """Why the budget is less than a call declared, if it is."""
    return "" if declared is None or declared <= run.budget else run.clamp_reason or "already_open"


def reclamp(state: State, org: Org, run: Run, approved: int) -> None:
    """Give an open run as much of what it declared as its limits now allow."""
    key, parent = _key_and_parent(state, run)
    exactly = approved > run.budget and state.rules.approvals_give_what_they_name
    budget, reason = clamp(org, key, parent, run.declared, approved, exactly=exactly)
    if budget > run.budget:
        set_budget(state, org, run, budget, reason)
    follow(state, run, parent, reason)


def follow(state: State, run: Run, parent: Run | None, reason: str) -> None:
    """A sub-run that its parent's budget clamped rises with that budget, if it was approved or pauses at its line."""
    wanted = reason == "parent_run" and (run.approved or run.at_line == "pause")
    if wanted and parent is not None and parent.state == "open":
        followers.add(state, parent, run.id)


def set_budget(state: State, org: Org, run: Run, budget: int, reason: str, actor: str = "") -> None:
    before, run.budget, run.clamp_reason = run.budget, budget, reason
    if budget == before:
        return
    if budget > before:  # it will near its new line again
        certain = run.spent - run.doubtful
        run.warned = min(run.warned, certain * WHOLE // budget)
    lifecycle.record(state, org, run, "budget_changed", code=reason, actor=actor, detail=BudgetChanged(before))
    state.waiting.wake_all(run_scope(run.org_id, run.id))
    lifecycle.review(state, org, run)
    if budget > before:
        followers.link_listed(state, run)
        listed, run.followers = run.followers, []
        for run_id in listed:
            _rise(state, org, state.runs[named(run.org_id, run_id)])
        followers.rise_from(state, run, run.first_follower)
        pass_on_raise(state, named(run.org_id, run.id))


def pass_on_raise(state: State, name: str) -> None:
    """Let the followers of the run with this name rise. Later records go on where this one stops."""
    while state.risen < MAX_RISEN and (run_id := state.rising.rows.get(name)):
        state.risen += 1
        parent = state.runs[name]
        run = state.runs[named(parent.org_id, run_id)]
        followers.remove(state, parent, run)
        _rise(state, state.orgs[run.org_id], run)


def _rise(state: State, org: Org, run: Run) -> None:
    lifecycle.expire_if_due(state, org, run)
    if run.state == "open":
        reclamp(state, org, run, run.approved)


def _key_and_parent(state: State, run: Run) -> tuple[Key, Run | None]:
    return state.keys[named(run.org_id, run.key_id)], state.lineage(run)[1] if run.ancestors else None


def _upper_bounds(org: Org, key: Key, parent: Run | None) -> list[Bound]:
    limits = [
        (cap.limit, reason)
        for caps, reason in ((key.caps, "key_cap"), (org.caps, "org_cap"))
        for cap in caps
        if cap.window == "total" and cap.armed and cap.limit
    ]
    return limits if parent is None else [*limits, (parent.budget, "parent_run")]
