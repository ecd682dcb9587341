"""May this call go ahead now? Tests it against each limit on its path, by that limit's own mode. Changes nothing.

A refusal for money already spent comes before one for what dead edges left, and that before a wait. Within each, the
run comes first, then its ancestors, the key and the organization.
"""

from typing import Final, NamedTuple

from runbreaker.ledger.book import CEILING, Book, Path
from runbreaker.ledger.caps import Standing, standings
from runbreaker.ledger.rows import Call, Run
from runbreaker.ledger.waiting import cap_scope, run_scope
from runbreaker.schemas.answers import RefusalCode
from runbreaker.schemas.commands import Quote
from runbreaker.schemas.money import price_of

LEAST_USEFUL_OUTPUT: Final = 256
_CLOSED: Final[dict[str, RefusalCode]] = {
    "tripped": "budget_exceeded",
    "expired": "run_expired",
    "stopped": "run_stopped",
    "finished": "run_stopped",
}
_LEFT_BY_DEAD_EDGE: Final = (
    "Calls lost with a failed gateway process are counted at their whole holds and leave no room. "
    "Correct their estimated charges to go on."
)


class Grant(NamedTuple):
    hold: int
    output_limit: int | None
    loose: bool


class Wait(NamedTuple):
    scope: str


class Refusal(NamedTuple):
    """`run` is the run that refuses; if it is still open, it has no room left under strict and must trip."""

    code: RefusalCode
    detail: str = ""
    run: Run | None = None
    standing: Standing | None = None


def barred(path: Path) -> Refusal | None:
    """The refusals that no amount of room would lift."""
    if path.key.entry.revoked_at:
        return Refusal("invalid_api_key")
    for run in path.runs:
        if run.state != "open":
            return Refusal(_CLOSED[run.state], run=run)
    return None


def decide(book: Book, path: Path, call: Call) -> Grant | Wait | Refusal:
    if refusal := barred(path):
        return refusal
    quote, hold, output_limit = call.quote, call.quote.estimate, None
    unverifiable: Refusal | None = None
    strict = call.kind != "check" and [run for run in path.runs if run.mode == "strict"]
    if strict:
        if quote.unbounded and not quote.free:
            return Refusal("unbounded_request", quote.unbounded)
        output_limit = quote.output_limit
        for run in strict:
            if run.held or _has_older(book, run_scope(run.org_id, run.id), call):
                continue  # not alone: it waits, or fits as it is
            fitting = _fit(quote, run.budget - run.spent)
            if fitting is not None:
                output_limit = min(output_limit, fitting)
            elif _fit(quote, run.budget - run.spent + run.doubtful) is None:
                return Refusal("budget_exceeded", run=run)
            else:
                unverifiable = Refusal("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
        hold = quote.ceiling + price_of(output_limit, quote.output_rate)

    loose, full, queues = False, [], bool(book.waiting.lanes)
    for run in path.runs:
        if run.spent >= run.budget:
            unverifiable = Refusal("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
        elif run.mode == "loose":
            loose = True
        else:
            needed = hold if strict and run.mode == "strict" else 1
            if run.spent + run.held + needed > run.budget or (
                queues and _has_older(book, run_scope(run.org_id, run.id), call)
            ):
                full.append(run_scope(run.org_id, run.id))

    for holder in path.key, path.org:
        if quote.free or not holder.entry.caps:
            continue
        for standing in standings(book, path.org, holder):
            cap = standing.cap
            if not cap.armed:
                continue
            if standing.certain >= cap.limit:
                return Refusal("budget_exceeded", standing=standing)
            if standing.spent >= cap.limit:
                unverifiable = unverifiable or Refusal("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
            elif cap.mode == "loose":
                loose = True
            elif standing.spent + standing.held >= cap.limit or (
                queues and _has_older(book, cap_scope(call.org_id, standing.key_id), call)
            ):
                full.append(cap_scope(call.org_id, standing.key_id))

    if unverifiable:
        return unverifiable
    if full:  # staying at the same gate keeps a long queue from moving back and forth between two
        return Wait(call.blocked_by if call.blocked_by in full else full[0])
    if hold > headroom(path):
        return Refusal("budget_unverifiable", "The organization has reached the most that the ledger can count.")
    return Grant(hold, output_limit if call.kind == "call" else None, loose)


def headroom(path: Path) -> int:
    return CEILING - path.org.account.spent - path.org.account.held


def _has_older(book: Book, scope: str, call: Call) -> bool:
    return book.waiting.has_older(scope, call.ticket)


def _fit(quote: Quote, room: int) -> int | None:
    """The highest output limit whose ceiling fits in `room`, or None if no useful one does."""
    room -= quote.ceiling
    if room >= price_of(quote.output_limit, quote.output_rate):
        return quote.output_limit
    if room < 0:
        return None
    tokens = room * 1_000_000 // quote.output_rate
    return tokens if tokens >= max(LEAST_USEFUL_OUTPUT, quote.least_output) else None
