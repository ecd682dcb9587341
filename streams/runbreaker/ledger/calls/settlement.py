"""The commands that end a call. Each may come twice, after the call has lapsed, or before the call itself."""

from runbreaker.ledger.calls import holds, leases, polling
from runbreaker.ledger.config import objects
from runbreaker.ledger.runs import tokens
from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import Path, State
from runbreaker.ledger.state.rows import Booking, Call, Maker, Org, Reference, in_order
from runbreaker.schemas.answers import Done
from runbreaker.schemas.commands import Bill, Cancel, Defer, Quote, Settle, SettleHold
from runbreaker.schemas.fields import call_id_of
from runbreaker.schemas.money import format_usd


def settle(state: State, command: Settle) -> None:
    call_id = call_id_of(state.sender, command.counter)
    if command.owns:
        call = _open_or_booked(state, command.org_id, call_id)
        objects.record(state, Maker(command.org_id, command.key_id, call.run_id if call else ""), command.owns)
    if state.calls.find(command.org_id, call_id) or not leases.claim(state, command.counter):
        _settle_call(state, command.org_id, call_id, command.bill)
    elif key := state.keys.get(named(command.org_id, command.key_id)):
        # It came before the Admit of a `started` call.
        org_id, tags = command.org_id, in_order(command.tags | key.entry.tags)
        call = Call(call_id, state.sender, command.counter, "call", org_id, command.key_id, "", tags, Quote(0), 0)
        call.level = state.head.level
        state.choose_accounts(Path(state.orgs[org_id], key, [], ()), call)
        holds.settle(state, call, command.bill)


def cancel(state: State, command: Cancel) -> None:
    call_id = call_id_of(state.sender, command.counter)
    call = state.calls.find(command.org_id, call_id)
    if call is None:
        booking = None if leases.claim(state, command.counter) else booked(state, command.org_id, call_id)
        if booking and booking.awaited and _take_back(state, booking.call):
            holds.settle_late(state, booking, Bill(0, code="cancelled"))
    elif _take_back(state, call):
        holds.withdraw(state, call, "cancelled")


def defer(state: State, command: Defer) -> None:
    """A call that has lapsed is listed too, so that what the provider says corrects the estimate."""
    org_id, name = command.org_id, named(command.org_id, command.response_id)
    call_id = call_id_of(state.sender, command.counter)
    call = _open_or_booked(state, org_id, call_id)
    objects.record(state, Maker(org_id, call.key_id, call.run_id) if call else Maker(org_id), command.owns)
    note = call.poll if call and call.poll and command.batch is None else command.batch
    is_new = state.responses.get(name) is None
    if is_new:
        asked = (command.model, command.tier) if state.rules.objects_have_owners else ("", "")
        state.responses.put(name, Reference(0, call_id, "", 0, *asked))
        if call and note is not None:
            polling.list_call(state, call, command.response_id, note)
    if call is None or call_id not in state.calls.rows:
        return
    if call.phase == "admitted":
        if note is not None:
            call.batch_id = command.response_id
        state.calls.detach(call, state.head.aged + (command.ttl * 1000 if note is None else polling.LISTED_LASTS))
    elif is_new and call.batch_id == call_id:  # its edge was taken for dead
        call.batch_id = command.response_id
        state.calls.changed(call)


def settle_hold(state: State, org: Org, command: SettleHold) -> Done:
    return _settle_tool(state, command) if command.hold_id else _settle_response(state, command)


def booked(state: State, org_id: str, call_id: str) -> Booking | None:
    booking = state.bookings.get(call_id)
    return booking if booking and booking.call.org_id == org_id else None


def _open_or_booked(state: State, org_id: str, call_id: str) -> Call | None:
    booking = state.bookings.peek(call_id)
    return state.calls.find(org_id, call_id) or (booking.call if booking and booking.call.org_id == org_id else None)


def _take_back(state: State, call: Call) -> bool:
    """Whether a Cancel undoes this call. If so, its idempotency key is free again."""
    if call.phase != "detached":
        return True
    if call.kind != "hold" or call.repeated:  # a repeat was told the hold's id, and its tool may be running
        return False
    if call.idempotency_key:
        state.idempotency.delete(call.idempotency_key)
    return True


def _settle_tool(state: State, command: SettleHold) -> Done:
    live, booking = state.calls.find(command.org_id, command.hold_id), booked(state, command.org_id, command.hold_id)
    call = booking.call if booking else live
    if (
        call is None
        or call.phase != "detached"
        or (call.kind, call.key_id) != ("hold", command.key_id)
        or (command.token and not tokens.reaches(command.token, state.runs.peek(named(call.org_id, call.run_id))))
    ):
        return Done(command.counter, "not_found", "This key has no hold with that id.")
    if booking is None:
        holds.settle(state, call, command.bill)
    elif booking.awaited:
        holds.settle_late(state, booking, command.bill)
    elif booking.cost != command.bill.cost:
        return Done(command.counter, "conflict", f"That hold was already settled at ${format_usd(booking.cost)}.")
    return Done(command.counter)


def _settle_response(state: State, command: SettleHold) -> Done:
    """A finished response may be fetched many times. Only the first fetch finds anything left to settle."""
    state.drop_batch(command.org_id, command.response_id)
    reference = state.responses.get(named(command.org_id, command.response_id))
    if reference is None:
        return Done(command.counter, "not_found", "No background response has that id.")
    _settle_call(state, command.org_id, reference.call_id, command.bill)
    return Done(command.counter)


def _settle_call(state: State, org_id: str, call_id: str, bill: Bill) -> None:
    if call := state.calls.find(org_id, call_id):
        if call.kind == "call":
            holds.settle(state, call, bill)
    elif (booking := booked(state, org_id, call_id)) and booking.call.kind == "call":
        holds.settle_late(state, booking, bill)
