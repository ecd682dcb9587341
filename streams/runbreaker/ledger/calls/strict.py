"""Sizes the hold of a call under a strict run: a true ceiling, with the output limit lowered if that makes it fit."""

from typing import Final, NamedTuple

from runbreaker.ledger.calls.limits import Size
from runbreaker.ledger.runs.refusals import paused
from runbreaker.ledger.state.names import run_scope
from runbreaker.ledger.state.partition import MAX_TOTAL, Path, State
from runbreaker.ledger.state.rows import Call, Run
from runbreaker.schemas.commands import Quote
from runbreaker.schemas.money import price_of

LEAST_USEFUL_OUTPUT: Final = 256


class NoRoom(NamedTuple):
    """This run is below its line but cannot take the call, even with nothing else held."""

    run: Run
    needed: int


def size(state: State, path: Path, call: Call, strict_runs: list[Run]) -> Size | NoRoom:
    quote, output_limit, unverifiable = call.quote, call.quote.output_limit, False
    for run in () if call.batch or paused(path) else strict_runs:
        alone = not run.held and not state.waiting.has_older(run_scope(run.org_id, run.id), call.ticket)
        if _fit(quote, run.budget - run.spent + run.doubtful) is None:
            if (culprit := _too_large_for(state, path, call, run)) is not run or alone:
                return NoRoom(culprit, _least_hold(quote))
        elif alone:  # with company it waits, or fits as it is
            fitting = _fit(quote, run.budget - run.spent)
            unverifiable |= fitting is None
            output_limit = output_limit if fitting is None else min(output_limit, fitting)
    hold = quote.ceiling + price_of(output_limit, quote.output_rate)
    return Size(hold, hold, "", output_limit if call.kind == "call" else None, unverifiable)


def _too_large_for(state: State, path: Path, call: Call, strict: Run) -> Run:
    """The run that trips or pauses when a strict run has no room: the nearest one that lacks the room too."""
    if not state.rules.sub_runs_answer_for_their_excess:
        return strict
    nearest = next(run for run in path.runs if _fit(call.quote, run.budget - run.spent + run.doubtful) is None)
    # A tool's hold trips only its own run. A pause is different: only the run that lacks room can be raised to end it.
    return path.runs[0] if call.kind == "hold" and nearest.at_line != "pause" else nearest


def _least_hold(quote: Quote) -> int:
    tokens = min(quote.output_limit, max(LEAST_USEFUL_OUTPUT, quote.least_output))
    return min(quote.ceiling + price_of(tokens, quote.output_rate), MAX_TOTAL)


def _fit(quote: Quote, room: int) -> int | None:
    """The highest output limit whose ceiling fits in `room`, or None if no useful one does."""
    room -= quote.ceiling
    if room >= price_of(quote.output_limit, quote.output_rate):
        return quote.output_limit
    if room < 0:
        return None
    tokens = room * 1_000_000 // quote.output_rate
    return tokens if tokens >= max(LEAST_USEFUL_OUTPUT, quote.least_output) else None
