"""Money moving: a hold is placed on a call's whole path, and ends settled, lapsed or released."""

from typing import Any

from runbreaker.ledger import caps, runs
from runbreaker.ledger.limits import headroom
from runbreaker.ledger.rows import Booking, Call
from runbreaker.ledger.state import Path, State
from runbreaker.ledger.waiting import cap_scope, run_scope
from runbreaker.schemas.commands import Bill


def place(state: State, path: Path, call: Call, hold: int) -> None:
    call.hold, call.admitted_at = hold, state.head.now
    _post(state, path, call, 0, hold, 0)


def keep(state: State, call: Call) -> None:
    """Store a call that is on its sender's lease."""
    state.calls.put(call.id, call)
    state.leased[call.sender][call.counter] = call


def detach(state: State, call: Call, ttl: int) -> None:
    """From now on the hold outlives its sender, and lapses after `ttl` seconds."""
    state.leased[call.sender].pop(call.counter, None)
    call.phase, call.due = "detached", state.head.aged + ttl * 1000
    state.calls.put(call.id, call)
    state.holds_ending.set(call.id, call.due)


def release(state: State, path: Path, call: Call) -> None:
    """End a call at no cost and with no receipt."""
    _remove(state, call)
    if call.hold:
        _post(state, path, call, 0, -call.hold, 0)


def withdraw(state: State, call: Call, code: str) -> None:
    """End a call that never went ahead."""
    path = state.path(call.org_id, call.key_id, call.run_id)
    release(state, path, call)
    if call.kind != "check":
        state.record_call(path, call, "cancelled", hold=call.hold, code=code)


def settle(state: State, call: Call, bill: Bill, *, lapsed: bool = False) -> None:
    """Replace the hold, if any, by the cost. A call that lapses while on a lease was lost with its edge."""
    path = state.path(call.org_id, call.key_id, call.run_id)
    doubtful = lapsed and call.phase != "detached"
    cost = min(call.hold if lapsed else bill.cost, headroom(path) + call.hold)
    call.admitted_at = call.admitted_at or state.head.now
    _remove(state, call)
    _post(state, path, call, cost, -call.hold, cost if doubtful else 0)
    kind = "served" if call.kind == "call" else "charged"
    state.record_call(path, call, kind, cost=cost, hold=call.hold, **_particulars(call, bill))
    if bill.estimated or call.kind == "hold":
        call.model = bill.model or call.model
        state.bookings.put(call.id, Booking(0, call, cost, bill.estimated, lapsed, doubtful))
    _review(state, path)


def lapse(state: State, call: Call) -> None:
    """Nobody will settle this call. If it may have gone ahead, it is charged its whole hold."""
    if call.phase in ("waiting", "offered"):
        withdraw(state, call, "edge_lost")
    else:
        code = "hold_expired" if call.phase == "detached" else "edge_lost"
        settle(state, call, Bill(0, estimated=True, code=code), lapsed=True)


def correct(state: State, booking: Booking, bill: Bill, actor: str = "") -> None:
    """Replace a booked cost. The receipt carries the difference."""
    call = booking.call
    path = state.path(call.org_id, call.key_id, call.run_id)
    difference = min(bill.cost - booking.cost, headroom(path))
    _post(state, path, call, difference, 0, -booking.cost if booking.doubtful else 0)
    booking.cost += difference
    booking.estimated, booking.doubtful = bill.estimated, False
    state.record_call(path, call, "corrected", cost=difference, actor=actor, **_particulars(call, bill))
    _review(state, path)


def settle_late(state: State, booking: Booking, bill: Bill) -> None:
    """The bill of a call that lapsed. It is taken once, and an estimate never replaces a member's correction."""
    if booking.awaited:
        booking.awaited = False
        if booking.estimated or not bill.estimated:
            correct(state, booking, bill)


def _remove(state: State, call: Call) -> None:
    if call.phase == "new":
        return
    state.calls.delete(call.id)
    if call.phase == "detached":
        state.holds_ending.discard(call.id)
        return
    del state.leased[call.sender][call.counter]
    if call.phase == "waiting":
        state.waiting.leave(call)
        state.waits_ending.discard(call.id)


def _post(state: State, path: Path, call: Call, spent: int, held: int, doubtful: int) -> None:
    org, key, lineage = path
    for run in lineage:
        run.spent += spent
        run.held += held
        run.doubtful += doubtful
    if lineage:
        lineage[0].own_spent += spent
    caps.post(state, org, key.account, call.admitted_at, spent, held, doubtful)
    caps.post(state, org, org.account, call.admitted_at, spent, held, doubtful)
    if state.waiting.lanes and (spent or held < 0):
        for run in lineage:
            state.waiting.wake(run_scope(run.org_id, run.id))
        state.waiting.wake(cap_scope(call.org_id, call.key_id))
        state.waiting.wake(cap_scope(call.org_id))


def _review(state: State, path: Path) -> None:
    for run in path.runs:
        runs.expire_if_due(state, path.org, run)
        runs.review(state, path.org, run)
    for holder in path.key, path.org:
        if holder.entry.caps:
            caps.review(state, path.org, holder)


def _particulars(call: Call, bill: Bill) -> dict[str, Any]:
    return {
        "model": bill.model or call.model,
        "input_tokens": bill.input_tokens,
        "output_tokens": bill.output_tokens,
        "cache_read_tokens": bill.cache_read_tokens,
        "cache_write_tokens": bill.cache_write_tokens,
        "estimated": bill.estimated,
        "code": bill.code,
        "pricing": bill.pricing,
    }
