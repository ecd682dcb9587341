"""Senders' leases: which counters are new, and whose calls lapse when a sender falls silent."""

from typing import Final

from runbreaker.ledger import holds
from runbreaker.ledger.book import Book
from runbreaker.ledger.rows import Lease
from runbreaker.schemas.commands import Heartbeat

LEASE: Final = 30_000  # milliseconds on the aged clock


def renew(book: Book, reply_to: int) -> None:
    lease = book.leases.rows.get(book.sender)
    if lease is None:
        # A sender that comes back must still have its repeats ignored.
        lease = book.old_leases.get(book.sender)
        if lease is None:
            lease = Lease(0)
        else:
            book.old_leases.delete(book.sender)
        book.leased[book.sender] = {}
    lease.reply_to, lease.renewed = reply_to, book.head.aged
    book.leases.put(book.sender, lease)


def claim(book: Book, counter: int) -> bool:
    """True the first time that the record's sender uses this counter, unless it has since called it over."""
    lease = book.leases.rows[book.sender]
    if counter > lease.floor:
        if counter in lease.seen:
            return False
        lease.seen.add(counter)
        return True
    if counter not in lease.missing:
        return False
    lease.missing.remove(counter)
    return True


def heartbeat(book: Book, command: Heartbeat) -> None:
    lease = book.leases.rows[book.sender]
    if command.beat <= lease.beat or command.issued < lease.floor:
        return
    still_open, issued = set(command.open), command.issued
    unseen = {counter for counter in still_open - lease.seen if lease.floor < counter <= issued}
    lease.missing = (lease.missing & still_open) | unseen
    lease.seen = {counter for counter in lease.seen if counter > issued}
    lease.beat, lease.floor = command.beat, issued
    calls = book.leased[book.sender]
    for counter in sorted(calls.keys() - still_open):
        if counter <= issued:
            holds.lapse(book, calls[counter])


def lapse_silent(book: Book) -> None:
    aged = book.head.aged
    if aged < book.leases_due:
        return
    for sender, lease in sorted(book.leases.rows.items()):
        if lease.renewed + LEASE <= aged:
            for _, call in sorted(book.leased[sender].items()):
                holds.lapse(book, call)
            del book.leased[sender]
            book.leases.delete(sender)
            book.old_leases.put(sender, lease)
    book.leases_due = min((lease.renewed for lease in book.leases.rows.values()), default=aged) + LEASE
