"""Money moving: a hold is placed on a call's whole path, and ends settled, lapsed or released."""

from typing import Any

from runbreaker.ledger import calls, caps, runs
from runbreaker.ledger.limits import headroom
from runbreaker.ledger.names import run_scope
from runbreaker.ledger.rows import Booking, Call
from runbreaker.ledger.state import Path, State
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.receipts import CallKind


def place(state: State, path: Path, call: Call, hold: int) -> None:
    call.hold, call.admitted_at = hold, state.head.now
    _post(state, path, call, 0, hold, 0)


def release(state: State, path: Path, call: Call) -> None:
    """End a call at no cost and with no receipt."""
    state.calls.end(call)
    if call.hold:
        _post(state, path, call, 0, -call.hold, 0)


def withdraw(state: State, call: Call, code: str) -> None:
    """End a call that never went ahead."""
    path = state.path(call)
    release(state, path, call)
    if call.kind != "check":
        state.record_call(path, call, "cancelled", hold=call.hold, code=code)


def settle(state: State, call: Call, bill: Bill, *, lapsed: bool = False) -> None:
    """Replace the hold, if any, by the cost. A call that lapses while on a lease was lost with its edge."""
    path = state.path(call)
    doubtful = lapsed and not calls.is_detached(call)
    cost = min(call.hold if lapsed else bill.cost, headroom(path) + call.hold)
    call.admitted_at = call.admitted_at or state.head.now
    state.calls.end(call)
    _post(state, path, call, cost, -call.hold, cost if doubtful else 0)
    kind: CallKind = "served" if call.kind == "call" else "charged"
    state.record_call(path, call, kind, cost=cost, hold=call.hold, **_particulars(call, bill))
    if bill.estimated or call.kind == "hold":
        call.model = bill.model or call.model
        state.bookings.put(call.id, Booking(0, call, cost, bill.estimated, lapsed, doubtful))
    _review(state, path)


def lapse(state: State, call: Call) -> None:
    """Nobody will settle this call. If it may have gone ahead, it is charged its whole hold."""
    if not calls.may_have_gone(call):
        withdraw(state, call, "edge_lost")
    else:
        code = "hold_expired" if calls.is_detached(call) else "edge_lost"
        settle(state, call, Bill(0, estimated=True, code=code), lapsed=True)


def correct(state: State, booking: Booking, bill: Bill, actor: str = "") -> None:
    """Replace a booked cost. The receipt carries the difference."""
    call = booking.call
    path = state.path(call)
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


def _post(state: State, path: Path, call: Call, spent: int, held: int, doubtful: int) -> None:
    lineage = path.runs
    for run in lineage:
        run.spent += spent
        run.held += held
        run.doubtful += doubtful
    if lineage:
        lineage[0].own_spent += spent
    for holder in path.accounts:
        caps.post(state, path.org, holder.account, call.admitted_at, spent, held, doubtful)
    if state.waiting.lanes and (spent or held < 0):
        for run in lineage:
            state.waiting.wake(run_scope(run.org_id, run.id))
        for holder in path.accounts:
            state.waiting.wake(holder.scope)


def _review(state: State, path: Path) -> None:
    for run in path.runs:
        runs.expire_if_due(state, path.org, run)
        runs.review(state, path.org, run)
    for holder in path.accounts:
        if holder.caps:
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
