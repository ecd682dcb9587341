"""May this call go ahead now? Tests it against each limit on its path, by that limit's own mode. Changes nothing.

A refusal for money already spent comes before one for what dead edges left, and that before a wait. Within each, the
run comes first, then its ancestors, the key, the tags and the organization.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from runbreaker.ledger.calls.learning import learned_hold
from runbreaker.ledger.caps.accounts import CapStatus, statuses
from runbreaker.ledger.state.names import run_scope
from runbreaker.ledger.state.partition import CEILING, Path, State
from runbreaker.ledger.state.rows import Call, Key, Run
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
_TRIPPED: Final[dict[str, RefusalCode]] = {"loop": "loop_detected", "max_calls": "max_calls"}


class Grant(NamedTuple):
    hold: int
    output_limit: int | None
    loose: bool


class Wait(NamedTuple):
    scope: str


class Refuse(NamedTuple):
    """`run` or `status` is the limit that refuses, if one does. `needed` is the least hold that did not fit."""

    code: RefusalCode
    reason: str = ""
    run: Run | None = None
    status: CapStatus | None = None
    needed: int = 0


class NoRoom(NamedTuple):
    """Under strict, this run is below its line but cannot take the call, even with nothing else held."""

    run: Run
    needed: int


class NoCallsLeft(NamedTuple):
    run: Run


_LEFT_BY_DEAD_EDGE: Final = Refuse("budget_unverifiable", "edge_lost")


def key_barred(state: State, key: Key) -> Refuse | None:
    if key.entry.works_at(state.head.now):
        return None
    return Refuse("invalid_api_key", "" if key.entry.revoked_at else "key_expired")


def barred(state: State, path: Path) -> Refuse | None:
    """The refusals that no amount of room would lift."""
    return key_barred(state, path.key) or closed(path)


def closed(path: Path) -> Refuse | None:
    for run in path.runs:
        if run.state == "open":
            continue
        if run.code == "no_room":
            return Refuse("budget_exceeded", "no_room", run, needed=run.needed)
        return Refuse(_TRIPPED.get(run.code) or _CLOSED[run.state], run=run)
    return None


def paused(path: Path) -> Refuse | None:
    """What a call gets once it can wait no longer for a paused run."""
    for run in path.runs:
        if run.paused_at:
            return Refuse("run_paused", run=run)
    return None


def decide(state: State, path: Path, call: Call) -> Grant | Wait | Refuse | NoRoom | NoCallsLeft:
    if refusal := barred(state, path):
        return refusal
    for run in path.runs:
        if run.max_calls and run.calls >= run.max_calls and call.kind == "call":
            return NoCallsLeft(run)
    quote, hold, output_limit = call.quote, call.quote.estimate, None
    unverifiable: Refuse | None = None
    pause = paused(path)
    strict = call.kind != "check" and [run for run in path.runs if run.mode == "strict"]
    if strict:
        if quote.unbounded and not quote.free:
            return Refuse("unbounded_request", quote.unbounded)
        output_limit = quote.output_limit
        for run in () if pause or call.batch else strict:
            if _fit(quote, run.budget - run.spent + run.doubtful) is None:
                if (culprit := _too_large_for(state, path, call, run)) is not run:
                    return NoRoom(culprit, _least_hold(quote))
                if _is_alone(state, run, call):
                    return NoRoom(run, _least_hold(quote))
            elif _is_alone(state, run, call):  # otherwise it waits, or fits as it is
                fitting = _fit(quote, run.budget - run.spent)
                if fitting is None:
                    unverifiable = _LEFT_BY_DEAD_EDGE
                else:
                    output_limit = min(output_limit, fitting)
        hold = quote.ceiling + price_of(output_limit, quote.output_rate)
    elif path.runs and path.runs[0].holds == "learned" and call.kind == "call" and not call.batch:
        hold = learned_hold(path, call)
    if call.batch:
        return pause or _decide_batch(state, path, call, hold, output_limit)

    loose, full, queues = False, [], bool(state.waiting.lanes)
    for run in path.runs:
        if run.paused_at:
            continue
        if run.spent >= run.budget:
            unverifiable = _LEFT_BY_DEAD_EDGE
        elif run.mode == "loose":
            loose = True
        else:
            needed = hold if strict and run.mode == "strict" else 1
            if run.spent + run.held + needed > run.budget or (
                queues and _has_older(state, run_scope(run.org_id, run.id), call)
            ):
                full.append(run_scope(run.org_id, run.id))

    for status in _armed_caps(state, path, call):
        cap = status.cap
        if status.certain >= cap.limit:
            return Refuse("budget_exceeded", status=status)
        if call.kind == "hold" and hold > cap.limit and state.head.level > 1:
            # It could last a day, and would shut out everyone else under the caps above.
            return Refuse("budget_exceeded", "above_limit", status=status, needed=hold)
        if status.spent >= cap.limit:
            unverifiable = _LEFT_BY_DEAD_EDGE
        elif cap.mode == "loose":
            loose = True
        elif status.spent + status.held >= cap.limit or (queues and _has_older(state, status.holder.scope, call)):
            full.append(status.holder.scope)

    if pause and pause.run:  # and at no other scope, where it would hold up other runs for as long as the pause lasts
        return Wait(run_scope(call.org_id, pause.run.id))
    if unverifiable:
        return unverifiable
    if full:  # staying at the same scope keeps a long queue from moving back and forth between two
        return Wait(call.blocked_by if call.blocked_by in full else full[0])
    return _grant(path, hold, output_limit if call.kind == "call" else None, loose)


def headroom(path: Path) -> int:
    return CEILING - path.org.account.spent - path.org.account.held


def _grant(path: Path, hold: int, output_limit: int | None, loose: bool) -> Grant | Refuse:
    return Refuse("budget_unverifiable", "ledger_full") if hold > headroom(path) else Grant(hold, output_limit, loose)


def _decide_batch(state: State, path: Path, call: Call, hold: int, output_limit: int | None) -> Grant | Refuse:
    """A batch cannot be stopped call by call, so its whole hold must fit, whatever the mode."""
    needed = min(hold, CEILING)
    for run in path.runs:
        if run.spent + run.held + hold > run.budget:
            return Refuse("batch_too_large", run=run, needed=needed)
    for status in _armed_caps(state, path, call):
        if status.certain >= status.cap.limit:
            return Refuse("budget_exceeded", status=status)
        if status.spent + status.held + hold > status.cap.limit:
            return Refuse("batch_too_large", status=status, needed=needed)
    return _grant(path, hold, output_limit, False)


def _armed_caps(state: State, path: Path, call: Call) -> Iterator[CapStatus]:
    for holder in () if call.quote.free else path.accounts:
        if holder.caps:
            yield from (status for status in statuses(state, path.org, holder) if status.cap.armed)


def _too_large_for(state: State, path: Path, call: Call, strict: Run) -> Run:
    """The run that must answer for a request that a strict run has no room for. A sub-run's excess is its own."""
    if state.head.level == 1:
        return strict
    nearest = next(run for run in path.runs if _fit(call.quote, run.budget - run.spent + run.doubtful) is None)
    # A pause ends nothing, and only the run that lacks the room can be raised to give it.
    return path.runs[0] if call.kind == "hold" and nearest.at_line != "pause" else nearest


def _is_alone(state: State, run: Run, call: Call) -> bool:
    return not run.held and not _has_older(state, run_scope(run.org_id, run.id), call)


def _has_older(state: State, scope: str, call: Call) -> bool:
    return state.waiting.has_older(scope, call.ticket)


def _least_hold(quote: Quote) -> int:
    tokens = min(quote.output_limit, max(LEAST_USEFUL_OUTPUT, quote.least_output))
    return min(quote.ceiling + price_of(tokens, quote.output_rate), CEILING)


def _fit(quote: Quote, room: int) -> int | None:
    """The highest output limit whose ceiling fits in `room`, or None if no useful one does."""
    room -= quote.ceiling
    if room >= price_of(quote.output_limit, quote.output_rate):
        return quote.output_limit
    if room < 0:
        return None
    tokens = room * 1_000_000 // quote.output_rate
    return tokens if tokens >= max(LEAST_USEFUL_OUTPUT, quote.least_output) else None
