"""Keys' and organizations' spend by window, and the caps on it."""

from collections.abc import Iterator
from typing import NamedTuple

from runbreaker.ledger.book import Book
from runbreaker.ledger.rows import Account, Key, Org, Period
from runbreaker.ledger.waiting import cap_scope
from runbreaker.ledger.windows import CALENDAR, window_end
from runbreaker.schemas.answers import CapRow
from runbreaker.schemas.directory import Cap
from runbreaker.schemas.fields import WHOLE
from runbreaker.schemas.money import format_usd


class Standing(NamedTuple):
    """A cap with its current window's figures. `certain` leaves out what dead edges left."""

    key_id: str
    cap: Cap
    period: Period
    spent: int
    certain: int
    held: int

    @property
    def scope(self) -> str:
        return "key" if self.key_id else "org"

    @property
    def detail(self) -> dict[str, str]:
        return {
            "scope": self.scope,
            "window": self.cap.window,
            "spent_usd": format_usd(self.spent),
            "limit_usd": format_usd(self.cap.limit),
            "armed": "true" if self.cap.armed else "false",
        }


def standings(book: Book, org: Org, holder: Key | Org) -> Iterator[Standing]:
    """The holder's caps, longest window first."""
    account = holder.account
    roll(book, org, account)
    key_id = holder.entry.id if isinstance(holder, Key) else ""
    for cap in holder.entry.caps:
        period = account.periods[cap.window]
        spent = account.spent - period.spent_before
        certain = spent - (account.doubtful - period.doubtful_before)
        yield Standing(key_id, cap, period, spent, certain, account.held - period.held_before)


def post(book: Book, org: Org, account: Account, admitted_at: int, spent: int, held: int, doubtful: int) -> None:
    """Add to the figures, in the windows that `admitted_at` fell in."""
    roll(book, org, account)
    account.spent += spent
    account.held += held
    account.doubtful += doubtful
    if admitted_at < account.rolled_at:
        for period in account.periods.values():
            if admitted_at < period.start:
                period.spent_before += spent
                period.held_before += held
                period.doubtful_before += doubtful


def roll(book: Book, org: Org, account: Account) -> None:
    """Bring the windows up to now. A change of time zone keeps their spend and moves their ends."""
    if book.head.now < account.rolls_at and account.zone_seq == org.zone_seq:
        return
    for change in org.zones:
        for window, period in account.periods.items():
            if change.seq > account.zone_seq and period.end > change.time:
                period.end = window_end(window, change.time, change.name)
    account.zone_seq = org.zone_seq
    now, timezone = book.head.now, org.entry.policy.timezone
    account.periods.setdefault("total", Period())
    for window in CALENDAR:
        if window not in account.periods or account.periods[window].end <= now:
            end = window_end(window, now, timezone)
            account.periods[window] = Period(now, end, account.spent, account.held, account.doubtful)
            account.rolled_at = now
    account.rolls_at = min(account.periods[window].end for window in CALENDAR)


def review(book: Book, org: Org, holder: Key | Org) -> None:
    """Announce the caps that spend has reached or neared, each once in a window."""
    for standing in standings(book, org, holder):
        period, limit = standing.period, standing.cap.limit
        if standing.certain >= limit:
            announce_reached(book, org, standing)
            continue
        period.reached = False  # a correction may have taken it back under
        for fraction in org.entry.policy.warn_at:
            if fraction > period.warned and standing.certain * WHOLE >= limit * fraction:
                period.warned = fraction
                detail = standing.detail | {"warn_at": str(fraction / WHOLE)}
                _record(book, org, standing, "cap_warned", "cap.warned", detail)


def announce_reached(book: Book, org: Org, standing: Standing) -> None:
    if not standing.period.reached:
        standing.period.reached = True
        _record(book, org, standing, "cap_reached", "cap.reached", standing.detail)
        book.waiting.stir_all(cap_scope(org.entry.org_id, standing.key_id))


def rows_of(book: Book, org: Org, holder: Key | Org) -> list[CapRow]:
    org_id, counts = org.entry.org_id, book.waiting.counts
    return [
        CapRow(each.key_id, each.cap, each.spent, each.held, counts[cap_scope(org_id, each.key_id)], each.period.end)
        for each in standings(book, org, holder)
    ]


def _record(book: Book, org: Org, standing: Standing, kind: str, event: str, detail: dict[str, str]) -> None:
    key_id = standing.key_id
    tags = book.keys[f"{org.entry.org_id}/{key_id}"].entry.tags if key_id else {}
    book.record(org, kind, [], key_id=key_id, tags=tags, event=event, detail=detail)
