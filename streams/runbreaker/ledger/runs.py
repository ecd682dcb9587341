"""A run's life. The first call that names it opens it, and it leaves `open` once and for good:

    open --> tripped    its spend reached its budget, or under strict no call fits any more
         --> expired    its TTL ran out (unless the policy only observes that)
         --> stopped    by a member
         --> finished   by its own key

Late settlements and charges still count against a closed run. Its children stay open, and are refused as it is.
"""

from typing import Any, Final, Literal

from runbreaker.ledger.names import named, run_scope
from runbreaker.ledger.rows import Key, Org, Run, in_order
from runbreaker.ledger.state import State
from runbreaker.schemas.commands import Request
from runbreaker.schemas.events import RunRow
from runbreaker.schemas.fields import WHOLE
from runbreaker.schemas.receipts import BudgetChanged, Expired, Opened, RunKind, Warned

MAX_LEVELS: Final = 8


class BadParentError(Exception):
    """The message completes a sentence about the parent."""


def enter(state: State, org: Org, key: Key, request: Request) -> Run:
    """The request's run, opened or tightened as its headers say."""
    terms = request.run
    run = state.runs.get(named(request.org_id, terms.id))
    if run is None:
        return _open(state, org, key, request)
    if terms.budget is not None and terms.budget < run.declared and run.key_id == request.key_id:
        expire_if_due(state, org, run)
        if run.state == "open":
            run.declared = terms.budget
            if terms.budget <= run.budget:
                _set_budget(state, org, run, terms.budget, "")
    return run


def clamp_reason(run: Run, declared: int | None) -> str:
    """Why the budget is less than a call declared, if it is."""
    return "" if declared is None or declared <= run.budget else run.clamp_reason or "already_open"


def approve(state: State, org: Org, run: Run, approved: int) -> None:
    expire_if_due(state, org, run)
    if run.state == "open" and run.clamp_reason == "policy_max":
        parent = state.lineage(run)[1] if run.ancestors else None
        budget, reason = _clamp(org, state.keys[named(run.org_id, run.key_id)], parent, run.declared, approved)
        if budget > run.budget:
            _set_budget(state, org, run, budget, reason)


def review(state: State, org: Org, run: Run) -> None:
    """Trip or warn, after spend rose or the budget fell. What dead edges left never counts here."""
    if run.state != "open":
        return
    certain = run.spent - run.doubtful
    if certain >= run.budget:
        close(state, org, run, "tripped")
        return
    for fraction in org.entry.policy.warn_at:
        if fraction > run.warned and certain * WHOLE >= run.budget * fraction:
            run.warned = fraction
            _record(state, org, run, "warned", event="run.warned", detail=Warned(fraction / WHOLE))


def close(
    state: State, org: Org, run: Run, ending: Literal["tripped", "expired", "stopped", "finished"], **fields: Any
) -> None:
    run.state, run.closed_at = ending, state.head.now
    _unschedule(state, run)
    state.waiting.wake_all(run_scope(run.org_id, run.id))
    _record(state, org, run, ending, event="" if ending == "finished" else f"run.{ending}", **fields)


def expire_if_due(state: State, org: Org, run: Run) -> None:
    """Also called wherever a run is used, since one record fires only so many timers."""
    if run.expires_at > state.head.now or named(run.org_id, run.id) not in state.expiries.rows:
        return
    if org.entry.policy.on_expiry == "refuse":
        close(state, org, run, "expired")
    else:
        _unschedule(state, run)
        _record(state, org, run, "expired", event="run.expired", detail=Expired(armed=False))


def row_of(run: Run, seq: int) -> RunRow:
    return RunRow(
        org_id=run.org_id,
        id=run.id,
        seq=seq,
        key_id=run.key_id,
        state=run.state,
        mode=run.mode,
        ancestors=run.ancestors,
        tags=run.tags,
        budget=run.budget,
        declared=run.declared,
        clamp_reason=run.clamp_reason,
        spent=run.spent,
        own_spent=run.own_spent,
        held=run.held,
        opened_at=run.opened_at,
        expires_at=run.expires_at,
        closed_at=run.closed_at,
    )


def _open(state: State, org: Org, key: Key, request: Request) -> Run:
    terms, policy, now = request.run, org.entry.policy, state.head.now
    parent = None
    if terms.parent_id:
        parent = state.runs.get(named(request.org_id, terms.parent_id))
        if parent is None:
            raise BadParentError("names no run of this organization")
        if len(parent.ancestors) + 1 >= MAX_LEVELS:
            raise BadParentError(f"would nest runs more than {MAX_LEVELS} levels deep")
    name = named(request.org_id, terms.id)
    approved = state.approvals.peek(name)
    if approved is not None:
        state.approvals.put(name, None)
    declared = policy.default_budget if terms.budget is None else terms.budget
    budget, reason = _clamp(org, key, parent, declared, approved or 0)
    run = Run(
        org_id=request.org_id,
        id=terms.id,
        key_id=request.key_id,
        mode=terms.mode or policy.default_mode,
        ancestors=[parent.id, *parent.ancestors] if parent else [],
        tags=in_order({tag: key.entry.tags.get(tag, value) for tag, value in request.tags.items()}),
        budget=budget,
        declared=declared,
        clamp_reason=reason,
        opened_at=now,
        expires_at=now + terms.ttl * 1000,
    )
    state.runs.put(name, run)
    state.expiries.put(name, run.expires_at)
    state.expiring.set(name, run.expires_at)
    detail = Opened(declared if reason else None, parent.id if parent else None)
    _record(state, org, run, "opened", code=reason, detail=detail)
    review(state, org, run)
    return run


def _clamp(org: Org, key: Key, parent: Run | None, declared: int, approved: int) -> tuple[int, str]:
    limits = [(declared, ""), (max(org.entry.policy.self_declare_threshold, approved), "policy_max")]
    for caps, reason in (key.entry.caps, "key_cap"), (org.entry.caps, "org_cap"):
        limits += [(cap.limit, reason) for cap in caps if cap.window == "total" and cap.armed and cap.limit]
    if parent is not None:
        limits.append((parent.budget, "parent_run"))
    return min(limits, key=lambda limit: limit[0])


def _set_budget(state: State, org: Org, run: Run, budget: int, reason: str) -> None:
    before, run.budget, run.clamp_reason = run.budget, budget, reason
    if budget == before:
        return
    if budget > before:  # it will near its new line again
        certain = run.spent - run.doubtful
        run.warned = min(run.warned, certain * WHOLE // budget)
    _record(state, org, run, "budget_changed", code=reason, detail=BudgetChanged(before))
    state.waiting.wake_all(run_scope(run.org_id, run.id))
    review(state, org, run)


def _unschedule(state: State, run: Run) -> None:
    name = named(run.org_id, run.id)
    if name in state.expiries.rows:
        state.expiries.delete(name)
        state.expiring.discard(name)


def _record(state: State, org: Org, run: Run, kind: RunKind, **fields: Any) -> None:
    tags = run.tags | state.keys[named(run.org_id, run.key_id)].entry.tags
    state.record(org, kind, [run], key_id=run.key_id, tags=tags, **fields)
