"""A member sets what something really cost."""

from runbreaker.ledger.calls import holds, settlement
from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Account, Booking, Call, Org, Run, in_order
from runbreaker.schemas.answers import Done
from runbreaker.schemas.commands import Bill, Correct, Original, Quote
from runbreaker.schemas.money import format_usd


def correct(state: State, org: Org, command: Correct) -> Done:
    booking = settlement.booked(state, command.org_id, command.call_id)
    if not state.rules.charges_are_correctable:
        return _correct_estimate(state, command, booking)
    if call := state.calls.find(command.org_id, command.call_id):
        if call.phase != "detached":
            return Done(command.counter, "conflict", "That call is still under way. Correct it once it has ended.")
        holds.settle(state, call, Bill(command.cost), actor=command.actor)
        return Done(command.counter)
    if booking is None and command.original:
        booking = _recall(state, org, command.call_id, command.original)
    if booking is None:
        return Done(command.counter, "not_found", "No estimate, charge or hold has that id.")
    if booking.estimated or booking.cost != command.cost:
        holds.correct(state, booking, Bill(command.cost), command.actor)
    return Done(command.counter)


def _correct_estimate(state: State, command: Correct, booking: Booking | None) -> Done:
    if booking is None:
        return Done(command.counter, "not_found", "No call with that id was charged an estimate in the last 30 days.")
    if booking.estimated:
        holds.correct(state, booking, Bill(command.cost), command.actor)
    elif booking.cost != command.cost:
        return Done(command.counter, "conflict", f"That call's cost, ${format_usd(booking.cost)}, is not an estimate.")
    return Done(command.counter)


def _recall(state: State, org: Org, call_id: str, original: Original) -> Booking | None:
    """Rebuild the booking of a charge that the ledger has forgotten, unless it is more than its accounts have spent."""
    org_id = org.entry.org_id
    key, run = state.keys.peek(named(org_id, original.key_id)), state.runs.peek(named(org_id, original.run_id))
    if key is None or (original.run_id and run is None) or state.bookings.get(call_id) or call_id in state.calls.rows:
        return None
    capped = sorted(name for name in set(original.capped) if original.tags.get(name))
    tag_accounts = [state.tag_account(org, name, original.tags[name], keep=False).account for name in capped]
    counted_in: list[Account | Run] = [key.account, *tag_accounts, *([run] if run else [])]
    for figures in counted_in:
        if original.cost > (figures.doubtful if original.doubtful else figures.spent - figures.doubtful):
            return None
    call = Call(
        call_id, "", 0, "charge", org_id, original.key_id, original.run_id, in_order(original.tags), Quote(0), 0
    )
    call.model, call.label, call.provider = original.model, original.label, original.provider
    recorded_at = max(min(original.recorded_at, state.head.now), 1)
    call.admitted_at, call.capped = min(original.admitted_at or recorded_at, recorded_at), capped
    return Booking(
        0, call, original.cost, original.estimated or original.doubtful, False, original.doubtful, recorded_at
    )
