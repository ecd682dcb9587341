"""May this call go ahead now? Sizes its hold, and tests that against each limit on its path. Changes nothing.

A refusal for money already spent comes before one for what dead edges left, and that before a wait.
"""

from typing import NamedTuple

from runbreaker.ledger.calls import strict
from runbreaker.ledger.calls.learning import learned_hold
from runbreaker.ledger.calls.limits import headroom, judge, limits_of
from runbreaker.ledger.calls.strict import NoRoom, Size
from runbreaker.ledger.runs.refusals import Refuse, barred, paused
from runbreaker.ledger.state.names import run_scope
from runbreaker.ledger.state.partition import Path, State
from runbreaker.ledger.state.rows import Call, Run


class Grant(NamedTuple):
    size: Size
    loose: bool


class Wait(NamedTuple):
    scope: str


class NoCallsLeft(NamedTuple):
    run: Run


def decide(state: State, path: Path, call: Call) -> Grant | Wait | Refuse | NoRoom | NoCallsLeft:
    if refusal := barred(state, path):
        return refusal
    for run in path.runs:
        if run.max_calls and run.calls >= run.max_calls and call.kind == "call":
            return NoCallsLeft(run)
    size = _size(state, path, call)
    if not isinstance(size, Size):
        return size
    if call.batch:
        return paused(path) or _decide_batch(state, path, call, size)
    return _decide_sized(state, path, call, size)


def _size(state: State, path: Path, call: Call) -> Size | Refuse | NoRoom:
    if call.kind == "check":
        return Size(1)
    if strict_runs := [run for run in path.runs if run.mode == "strict"]:
        if call.quote.unbounded and not call.quote.free:
            return Refuse("unbounded_request", call.quote.unbounded)
        return strict.size(state, path, call, strict_runs)
    learned = path.runs and path.runs[0].holds == "learned" and call.kind == "call" and not call.batch
    return Size(learned_hold(path, call) if learned else call.quote.estimate)


def _decide_sized(state: State, path: Path, call: Call, size: Size) -> Grant | Wait | Refuse:
    loose, unverifiable, full = False, size.unverifiable, []
    for limit in limits_of(state, path, call):
        if limit.run and limit.run.paused_at:
            continue
        outcome = judge(limit, size.hold)
        if outcome == "reached":
            return limit.refuses("budget_exceeded")
        if call.kind == "hold" and limit.status and size.hold > limit.line and state.rules.tool_holds_are_rechecked:
            return limit.refuses("budget_exceeded", "above_limit", size.hold)
        loose |= outcome == "loose"
        unverifiable |= outcome == "unverifiable"
        if outcome == "full" or (outcome == "fits" and state.waiting.has_older(limit.scope, call.ticket)):
            full.append(limit.scope)
    if (pause := paused(path)) and pause.run:  # waiting anywhere else would hold up other runs for the whole pause
        return Wait(run_scope(call.org_id, pause.run.id))
    if unverifiable:
        return Refuse("budget_unverifiable", "edge_lost")
    if full:  # staying at the same scope keeps a long queue from moving back and forth between two
        return Wait(call.blocked_by if call.blocked_by in full else full[0])
    return _grant(path, call, size, loose)


def _decide_batch(state: State, path: Path, call: Call, size: Size) -> Grant | Refuse:
    """A batch cannot be stopped call by call, so its whole hold must fit, whatever the mode."""
    for limit in limits_of(state, path, call):
        if limit.certain >= limit.line:
            return limit.refuses("budget_exceeded")
        if limit.spent + limit.held + size.hold > limit.line:
            return limit.refuses("batch_too_large", needed=size.hold)
    return _grant(path, call, size, False)


def _grant(path: Path, call: Call, size: Size, loose: bool) -> Grant | Refuse:
    if call.kind != "check" and size.hold > headroom(path):
        return Refuse("budget_unverifiable", "ledger_full")
    return Grant(size, loose)
