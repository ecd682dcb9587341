"""A request's way to its verdict: admitted, refused, or queued until it is one of the two."""

from typing import Any, Final

from runbreaker.ledger import calls, caps, holds, runs
from runbreaker.ledger.limits import Grant, Refuse, Wait, barred, decide, headroom
from runbreaker.ledger.names import named
from runbreaker.ledger.rows import Call, Key, Org, Reference, in_order
from runbreaker.ledger.state import Path, State
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit, Bill, Charge, Check, Hold, Quote
from runbreaker.schemas.fields import call_id_of
from runbreaker.schemas.receipts import Detail, Refused

_NOTHING: Final = Quote(0)
_LAST_TICKET: Final = 2**63


def request(state: State, org: Org, key: Key, command: Admit | Check | Hold | Charge) -> None:
    call, path = _call_of(state, command), Path(org, key, [], (key, org))
    if call.id in state.calls.rows:  # a repeat so late that its sender is forgotten, though its hold is not
        return
    call.tags = in_order(command.tags | key.entry.tags)
    if isinstance(command, Admit) and command.started:
        _start(state, path, call)
        return
    if key.entry.revoked_at:
        _refuse(state, path, call, Refuse("invalid_api_key"))
        return
    if call.idempotency_key and _answer_repeat(state, _existing_path(state, path, command.run.id), call):
        return
    if command.run.id:
        try:
            run = runs.enter(state, org, key, command)
        except runs.BadParentError as error:
            _refuse(state, path, call, Refuse("invalid_run_parent", str(error)))
            return
        path = path._replace(runs=state.lineage(run))
        call.run_id, call.clamp_reason = run.id, runs.clamp_reason(run, command.run.budget)
        call.tags = in_order(run.tags | call.tags)
    if isinstance(command, Charge):
        holds.settle(state, call, Bill(command.amount))
        _remember(state, call)
        _answer(state, path, call, "admitted")
        return
    serve_waiting(state)  # a lowered budget may have moved older calls, and they go first
    _examine(state, path, call)


def confirm(state: State, org_id: str, counter: int) -> None:
    call = state.calls.find(org_id, call_id_of(state.sender, counter))
    if call is None:
        detail = "The call's turn lapsed before the gateway could take it."
        state.answer(state.sender, Verdict(counter, "refused", code="budget_unverifiable", detail=detail))
    elif calls.is_offered(call):
        path = state.path(call)
        _expire(state, path)
        if call.idempotency_key and _answer_repeat(state, path, call):
            return
        if refusal := barred(path):
            _refuse(state, path, call, refusal)
        else:
            _admit(state, path, call)


def serve_waiting(state: State) -> None:
    """Examine the heads that something has woken, oldest first."""
    while (call_id := state.waiting.woken.pop(_LAST_TICKET)) is not None:
        call = state.calls.rows[call_id]
        path = state.path(call)
        if call.deadline <= state.head.now:
            _time_out(state, path, call)
        elif not (call.idempotency_key and _answer_repeat(state, path, call)):
            _examine(state, path, call)


def wait_ended(state: State, call: Call) -> None:
    """Its time is up, or the window of the cap that it waits for has rolled over."""
    if call.deadline <= state.head.now:
        _time_out(state, state.path(call), call)
    else:
        state.waiting.woken.set(call.id, call.ticket)


def _call_of(state: State, command: Admit | Check | Hold | Charge) -> Call:
    state.head.tickets += 1
    sender, counter = state.sender, command.counter
    call_id, ticket = call_id_of(sender, counter), state.head.tickets
    call = Call(call_id, sender, counter, "check", command.org_id, command.key_id, "", {}, _NOTHING, ticket)
    if isinstance(command, Admit):
        call.kind, call.quote, call.model = "call", command.quote, command.model
    elif not isinstance(command, Check):
        call.kind, call.ttl = ("hold", command.ttl) if isinstance(command, Hold) else ("charge", 0)
        call.quote, call.label = Quote(command.amount, command.amount), command.label
        if command.idempotency_key:
            call.idempotency_key = f"{command.org_id}/{command.key_id}/{command.idempotency_key}"
            call.request_hash = command.request_hash
    return call


def _existing_path(state: State, path: Path, run_id: str) -> Path:
    run = state.runs.get(named(path.org.entry.org_id, run_id))
    return path._replace(runs=state.lineage(run)) if run else path


def _examine(state: State, path: Path, call: Call) -> None:
    _expire(state, path)
    decision = decide(state, path, call)
    if isinstance(decision, Grant):
        _grant(state, path, call, decision)
    elif isinstance(decision, Wait):
        _queue(state, path, call, decision.scope)
    else:
        _refuse(state, path, call, decision)


def _expire(state: State, path: Path) -> None:
    for run in path.runs:
        runs.expire_if_due(state, path.org, run)


def _start(state: State, path: Path, call: Call) -> None:
    """The call has gone already, under no armed limit. It is held so that it lapses if its edge dies."""
    _record_shadows(state, path, call)
    holds.place(state, path, call, min(call.quote.estimate, headroom(path)))
    state.calls.admit(call)


def _grant(state: State, path: Path, call: Call, grant: Grant) -> None:
    _record_shadows(state, path, call)
    if call.kind == "check":
        holds.release(state, path, call)
        _answer(state, path, call, "admitted")
        return
    call.output_limit, call.loose = grant.output_limit, grant.loose
    holds.place(state, path, call, grant.hold)
    if calls.is_new(call):
        _admit(state, path, call)
        return
    # Its edge may have died while it waited. Until it confirms, it lapses free.
    state.calls.offer(call)
    _answer(state, path, call, "offered")


def _admit(state: State, path: Path, call: Call) -> None:
    if call.kind == "hold":
        state.calls.detach(call, state.head.aged + call.ttl * 1000)
        _remember(state, call)
        state.record_call(path, call, "held", hold=call.hold)
    else:
        state.calls.admit(call)
    _answer(state, path, call, "admitted")


def _queue(state: State, path: Path, call: Call, scope: str) -> None:
    if calls.is_new(call):
        seconds = path.org.entry.policy.max_wait_seconds
        if not seconds:
            _refuse(state, path, call, Refuse("budget_busy"))
            return
        state.calls.queue(call, path.runs[0].ancestors if path.runs else (), state.head.now + seconds * 1000)
        _answer(state, path, call, "queued", wait_seconds=seconds)
    state.calls.wait(call, scope, next((each.account.rolls_at for each in path.accounts if each.scope == scope), None))


def _time_out(state: State, path: Path, call: Call) -> None:
    _expire(state, path)
    _refuse(state, path, call, barred(path) or Refuse("budget_busy"))


def _refuse(state: State, path: Path, call: Call, refusal: Refuse) -> None:
    holds.release(state, path, call)
    call.hold, call.output_limit = 0, None
    event = scope = window = ""
    detail: Detail = Refused(refusal.detail or None)
    if refusal.run is not None:
        own = path.runs[0]
        if refusal.run.state == "open":
            runs.close(state, path.org, refusal.run, "tripped", code="no_room")
        if refusal.code == "budget_exceeded":
            scope = window = "run"
        detail = Refused(None, scope or None, window or None, None if refusal.run is own else refusal.run.id)
        if not own.refused:
            own.refused, event = True, "run.refused"
    elif refusal.status is not None:
        caps.announce_reached(state, path.org, refusal.status)
        scope, window, detail = refusal.status.scope, refusal.status.cap.window, refusal.status.detail
    state.record_call(path, call, "refused", code=refusal.code, event=event, detail=detail)
    _answer(state, path, call, "refused", code=refusal.code, scope=scope, window=window, detail=refusal.detail)


def _record_shadows(state: State, path: Path, call: Call) -> None:
    for holder in path.accounts:
        if call.quote.free or not holder.caps:
            continue
        for status in caps.statuses(state, path.org, holder):
            if not status.cap.armed and status.certain >= status.cap.limit:
                caps.announce_reached(state, path.org, status)
                state.record_call(path, call, "would_refuse", code="budget_exceeded", detail=status.detail)
                return


def _remember(state: State, call: Call) -> None:
    if call.idempotency_key:
        state.idempotency.put(call.idempotency_key, Reference(0, call.id, call.request_hash, call.hold))


def _answer_repeat(state: State, path: Path, call: Call) -> bool:
    """Whether the call's idempotency key was used before. If so, the call has now been answered."""
    first = state.idempotency.get(call.idempotency_key)
    if first is None:
        return False
    if first.request_hash != call.request_hash:
        _refuse(state, path, call, Refuse("idempotency_conflict"))
        return True
    holds.release(state, path, call)
    if held := state.calls.rows.get(first.call_id):
        held.repeated = True
        state.calls.changed(held)
    elif booking := state.bookings.get(first.call_id):
        booking.call.repeated = True
    call.id, call.hold = first.call_id, first.hold
    _answer(state, path, call, "admitted")
    return True


def _answer(state: State, path: Path, call: Call, outcome: Any, **fields: Any) -> None:
    verdict = Verdict(call.counter, outcome, call.id, call.hold, call.output_limit, call.loose, **fields)
    if path.runs:
        run = path.runs[0]
        verdict.run_budget, verdict.run_spent, verdict.clamp_reason = run.budget, run.spent, call.clamp_reason
    state.answer(call.sender, verdict)
