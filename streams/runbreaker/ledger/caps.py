"""Keys' and organizations' spend by window, and the caps on it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from runbreaker.ledger.names import cap_scope, named
from runbreaker.ledger.rows import Account, Key, Org, Period
from runbreaker.ledger.state import State
from runbreaker.ledger.windows import CALENDAR, window_end
from runbreaker.schemas.answers import CapRow
from runbreaker.schemas.directory import Cap
from runbreaker.schemas.fields import WHOLE
from runbreaker.schemas.receipts import CapFigures, Kind


class CapStatus(NamedTuple):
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
    def detail(self) -> CapFigures:
        return CapFigures(self.scope, self.cap.window, self.spent, self.cap.limit, self.cap.armed)


def statuses(state: State, org: Org, holder: Key | Org) -> Iterator[CapStatus]:
    """The holder's caps, longest window first."""
    account = holder.account
    roll(state, org, account)
    key_id = holder.entry.id if isinstance(holder, Key) else ""
    for cap in holder.entry.caps:
        period = account.periods[cap.window]
        spent = account.spent - period.spent_before
        certain = spent - (account.doubtful - period.doubtful_before)
        yield CapStatus(key_id, cap, period, spent, certain, account.held - period.held_before)


def post(state: State, org: Org, account: Account, admitted_at: int, spent: int, held: int, doubtful: int) -> None:
    """Add to the figures, in the windows that `admitted_at` fell in."""
    roll(state, org, account)
    account.spent += spent
    account.held += held
    account.doubtful += doubtful
    if admitted_at < account.rolled_at:
        for period in account.periods.values():
            if admitted_at < period.start:
                period.spent_before += spent
                period.held_before += held
                period.doubtful_before += doubtful


def roll(state: State, org: Org, account: Account) -> None:
    """Bring the windows up to now. A change of time zone keeps their spend and moves their ends."""
    if state.head.now < account.rolls_at and account.zone_seq == org.zone_seq:
        return
    for change in org.zones:
        for window, period in account.periods.items():
            if change.seq > account.zone_seq and period.end > change.time:
                period.end = window_end(window, change.time, change.name)
    account.zone_seq = org.zone_seq
    now, timezone = state.head.now, org.entry.policy.timezone
    account.periods.setdefault("total", Period())
    for window in CALENDAR:
        if window not in account.periods or account.periods[window].end <= now:
            end = window_end(window, now, timezone)
            account.periods[window] = Period(now, end, account.spent, account.held, account.doubtful)
            account.rolled_at = now
    account.rolls_at = min(account.periods[window].end for window in CALENDAR)


def review(state: State, org: Org, holder: Key | Org) -> None:
    """Announce the caps that spend has reached or neared, each once in a window."""
    for status in statuses(state, org, holder):
        period, limit = status.period, status.cap.limit
        if status.certain >= limit:
            announce_reached(state, org, status)
            continue
        period.reached = False  # a correction may have taken it back under
        for fraction in org.entry.policy.warn_at:
            if fraction > period.warned and status.certain * WHOLE >= limit * fraction:
                period.warned = fraction
                detail = replace(status.detail, warn_at=fraction / WHOLE)
                _record(state, org, status, "cap_warned", "cap.warned", detail)


def announce_reached(state: State, org: Org, status: CapStatus) -> None:
    if not status.period.reached:
        status.period.reached = True
        _record(state, org, status, "cap_reached", "cap.reached", status.detail)
        state.waiting.wake_all(cap_scope(org.entry.org_id, status.key_id))


def rows_of(state: State, org: Org, holder: Key | Org) -> list[CapRow]:
    org_id, counts = org.entry.org_id, state.waiting.counts
    return [
        CapRow(each.key_id, each.cap, each.spent, each.held, counts[cap_scope(org_id, each.key_id)], each.period.end)
        for each in statuses(state, org, holder)
    ]


def _record(state: State, org: Org, status: CapStatus, kind: Kind, event: str, detail: CapFigures) -> None:
    key_id = status.key_id
    tags = state.keys[named(org.entry.org_id, key_id)].entry.tags if key_id else {}
    state.record(org, kind, [], key_id=key_id, tags=tags, event=event, detail=detail)
