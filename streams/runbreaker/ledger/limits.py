"""May this call go ahead now? Tests it against each limit on its path, by that limit's own mode. Changes nothing.

A refusal for money already spent comes before one for what dead edges left, and that before a wait. Within each, the
run comes first, then its ancestors, the key and the organization.
"""

from typing import Final, NamedTuple

from runbreaker.ledger.caps import CapStatus, statuses
from runbreaker.ledger.names import run_scope
from runbreaker.ledger.rows import Call, Run
from runbreaker.ledger.state import CEILING, Path, State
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


class Refuse(NamedTuple):
    """`run` is the run that refuses; if it is still open, it has no room left under strict and must trip."""

    code: RefusalCode
    detail: str = ""
    run: Run | None = None
    status: CapStatus | None = None


def barred(path: Path) -> Refuse | None:
    """The refusals that no amount of room would lift."""
    if path.key.entry.revoked_at:
        return Refuse("invalid_api_key")
    for run in path.runs:
        if run.state != "open":
            return Refuse(_CLOSED[run.state], run=run)
    return None


def decide(state: State, path: Path, call: Call) -> Grant | Wait | Refuse:
    if refusal := barred(path):
        return refusal
    quote, hold, output_limit = call.quote, call.quote.estimate, None
    unverifiable: Refuse | None = None
    strict = call.kind != "check" and [run for run in path.runs if run.mode == "strict"]
    if strict:
        if quote.unbounded and not quote.free:
            return Refuse("unbounded_request", quote.unbounded)
        output_limit = quote.output_limit
        for run in strict:
            if run.held or _has_older(state, run_scope(run.org_id, run.id), call):
                continue  # not alone: it waits, or fits as it is
            fitting = _fit(quote, run.budget - run.spent)
            if fitting is not None:
                output_limit = min(output_limit, fitting)
            elif _fit(quote, run.budget - run.spent + run.doubtful) is None:
                return Refuse("budget_exceeded", run=run)
            else:
                unverifiable = Refuse("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
        hold = quote.ceiling + price_of(output_limit, quote.output_rate)

    loose, full, queues = False, [], bool(state.waiting.lanes)
    for run in path.runs:
        if run.spent >= run.budget:
            unverifiable = Refuse("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
        elif run.mode == "loose":
            loose = True
        else:
            needed = hold if strict and run.mode == "strict" else 1
            if run.spent + run.held + needed > run.budget or (
                queues and _has_older(state, run_scope(run.org_id, run.id), call)
            ):
                full.append(run_scope(run.org_id, run.id))

    for holder in path.accounts:
        if quote.free or not holder.caps:
            continue
        for status in statuses(state, path.org, holder):
            cap = status.cap
            if not cap.armed:
                continue
            if status.certain >= cap.limit:
                return Refuse("budget_exceeded", status=status)
            if status.spent >= cap.limit:
                unverifiable = unverifiable or Refuse("budget_unverifiable", _LEFT_BY_DEAD_EDGE)
            elif cap.mode == "loose":
                loose = True
            elif status.spent + status.held >= cap.limit or (queues and _has_older(state, holder.scope, call)):
                full.append(holder.scope)

    if unverifiable:
        return unverifiable
    if full:  # staying at the same scope keeps a long queue from moving back and forth between two
        return Wait(call.blocked_by if call.blocked_by in full else full[0])
    if hold > headroom(path):
        return Refuse("budget_unverifiable", "The organization has reached the most that the ledger can count.")
    return Grant(hold, output_limit if call.kind == "call" else None, loose)


def headroom(path: Path) -> int:
    return CEILING - path.org.account.spent - path.org.account.held


def _has_older(state: State, scope: str, call: Call) -> bool:
    return state.waiting.has_older(scope, call.ticket)


def _fit(quote: Quote, room: int) -> int | None:
    """The highest output limit whose ceiling fits in `room`, or None if no useful one does."""
    room -= quote.ceiling
    if room >= price_of(quote.output_limit, quote.output_rate):
        return quote.output_limit
    if room < 0:
        return None
    tokens = room * 1_000_000 // quote.output_rate
    return tokens if tokens >= max(LEAST_USEFUL_OUTPUT, quote.least_output) else None
