"""Idempotency keys, which make a tool's hold or a charge safe to ask for again."""

from runbreaker.ledger.calls import holds, verdicts
from runbreaker.ledger.runs import lifecycle
from runbreaker.ledger.runs.refusals import Refuse, barred
from runbreaker.ledger.state.partition import Path, State
from runbreaker.ledger.state.rows import Call, Reference


def remember(state: State, call: Call) -> None:
    if call.idempotency_key:
        state.idempotency.put(call.idempotency_key, Reference(0, call.id, call.request_hash, call.hold))


def answer(state: State, path: Path, call: Call) -> bool:
    """Whether the call's idempotency key was used before. If so, the call has now been answered."""
    first = state.idempotency.get(call.idempotency_key)
    if first is None:
        return False
    if refusal := _refusal(state, path, call, first):
        verdicts.refuse(state, path, call, refusal)
        return True
    holds.release(state, path, call)
    if held := state.calls.rows.get(first.call_id):
        held.repeated = True
        state.calls.changed(held)
    elif booking := state.bookings.get(first.call_id):
        booking.call.repeated = True
    call.id, call.hold = first.call_id, first.hold
    verdicts.answer(state, path, call, "admitted")
    return True


def _refusal(state: State, path: Path, call: Call, first: Reference) -> Refuse | None:
    if first.request_hash != call.request_hash:
        return Refuse("idempotency_conflict")
    if call.kind != "hold" or not state.rules.tool_holds_are_rechecked:
        return None
    # The answer to a hold is a go-ahead, which is true only while the run is open and the money is still held.
    lifecycle.expire_path(state, path)
    return barred(state, path) or (None if first.call_id in state.calls.rows else Refuse("hold_settled"))
