"""Sizes the hold of a model call that is not under a strict run."""

from collections.abc import Iterable
from typing import Final

from runbreaker.ledger.calls.learning import learned_hold
from runbreaker.ledger.calls.limits import Limit, Size
from runbreaker.ledger.state.partition import Path
from runbreaker.ledger.state.rows import Call
from runbreaker.schemas.fields import HeldAs

_LARGE: Final = 10  # a ceiling is large if the room that is left would not take this many


def size(path: Path, call: Call, limits: Iterable[Limit]) -> Size:
    quote = call.quote
    ceiling = quote.worst or quote.estimate
    if call.batch:
        return Size(ceiling, None)
    asked = [run.holds for run in path.runs] or [path.org.entry.policy.default_holds]
    held_as: HeldAs = ""
    if "limit" not in asked:
        if 0 < quote.opening < ceiling:
            return Size(quote.opening, ceiling, "watched", entry=min(quote.entry or quote.opening, quote.opening))
        if 0 < quote.limited < ceiling and any(_crowds(limit, ceiling) for limit in limits):
            ceiling, held_as = quote.limited, "limited"
    learned = learned_hold(path, call) if path.runs and asked[0] == "learned" else 0
    return Size(min(learned or ceiling, ceiling), ceiling, held_as)


def _crowds(limit: Limit, ceiling: int) -> bool:
    """A call with no company is never changed."""
    return limit.mode == "line" and limit.pool.calls > 0 and ceiling * _LARGE > limit.line - limit.exposed()
