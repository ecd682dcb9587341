"""The commands that end a call. Each may come twice, after the call has lapsed, or before the call itself."""

from runbreaker.ledger import holds, leases
from runbreaker.ledger.book import Book
from runbreaker.ledger.rows import Booking, Call, Reference, in_order
from runbreaker.schemas.answers import Done
from runbreaker.schemas.commands import Bill, Cancel, Defer, Quote, Settle, SettleHold
from runbreaker.schemas.fields import call_id_of
from runbreaker.schemas.money import format_usd


def settle(book: Book, command: Settle) -> None:
    call_id = call_id_of(book.sender, command.counter)
    if call := _live(book, command.org_id, call_id):
        if call.kind == "call":
            holds.settle(book, call, command.bill)
    elif leases.claim(book, command.counter):  # it overtook the Admit of a call that had not waited for one
        if key := book.keys.get(f"{command.org_id}/{command.key_id}"):
            org_id, tags = command.org_id, in_order(command.tags | key.entry.tags)
            call = Call(call_id, book.sender, command.counter, "call", org_id, command.key_id, "", tags, Quote(0), 0)
            holds.settle(book, call, command.bill)
    elif (booking := booked(book, command.org_id, call_id)) and booking.call.kind == "call":
        holds.settle_late(book, booking, command.bill)


def cancel(book: Book, command: Cancel) -> None:
    call_id = call_id_of(book.sender, command.counter)
    call = _live(book, command.org_id, call_id)
    if call is None:
        booking = None if leases.claim(book, command.counter) else booked(book, command.org_id, call_id)
        if booking and booking.awaited and _take_back(book, booking.call):
            holds.settle_late(book, booking, Bill(0, code="cancelled"))
    elif _take_back(book, call):
        holds.withdraw(book, call, "cancelled")


def defer(book: Book, command: Defer) -> None:
    call_id, name = call_id_of(book.sender, command.counter), f"{command.org_id}/{command.response_id}"
    if book.responses.get(name) is None:
        book.responses.put(name, Reference(0, call_id))
    call = _live(book, command.org_id, call_id)
    if call and call.phase == "admitted":
        holds.detach(book, call, command.ttl)


def settle_hold(book: Book, command: SettleHold) -> Done:
    return _settle_tool(book, command) if command.hold_id else _settle_response(book, command)


def booked(book: Book, org_id: str, call_id: str) -> Booking | None:
    booking = book.bookings.get(call_id)
    return booking if booking and booking.call.org_id == org_id else None


def _take_back(book: Book, call: Call) -> bool:
    """Whether a Cancel undoes this call. If so, its idempotency key is free again."""
    if call.phase != "detached":
        return True
    if call.kind != "hold" or call.repeated:  # a repeat was told the hold's id, and its tool may be running
        return False
    if call.idempotency_key:
        book.idempotency.delete(call.idempotency_key)
    return True


def _live(book: Book, org_id: str, call_id: str) -> Call | None:
    call = book.calls.rows.get(call_id)
    return call if call and call.org_id == org_id else None


def _settle_tool(book: Book, command: SettleHold) -> Done:
    live, booking = _live(book, command.org_id, command.hold_id), booked(book, command.org_id, command.hold_id)
    call = booking.call if booking else live
    if call is None or (call.kind, call.phase, call.key_id) != ("hold", "detached", command.key_id):
        return Done(command.counter, "not_found", "This key has no hold with that id.")
    if booking is None:
        holds.settle(book, call, command.bill)
    elif booking.awaited:
        holds.settle_late(book, booking, command.bill)
    elif booking.cost != command.bill.cost:
        return Done(command.counter, "conflict", f"That hold was already settled at ${format_usd(booking.cost)}.")
    return Done(command.counter)


def _settle_response(book: Book, command: SettleHold) -> Done:
    """A finished response may be fetched many times. Only the first fetch finds anything left to settle."""
    reference = book.responses.get(f"{command.org_id}/{command.response_id}")
    if reference is None:
        return Done(command.counter, "not_found", "No background response has that id.")
    if call := _live(book, command.org_id, reference.call_id):
        if call.kind == "call":
            holds.settle(book, call, command.bill)
    elif (booking := booked(book, command.org_id, reference.call_id)) and booking.call.kind == "call":
        holds.settle_late(book, booking, command.bill)
    return Done(command.counter)
