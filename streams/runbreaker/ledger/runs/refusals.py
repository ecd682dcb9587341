"""A refusal, and those that no amount of room would lift: the key does not work, or a run is closed or paused."""

from typing import Final, NamedTuple

from runbreaker.ledger.caps.accounts import CapStatus
from runbreaker.ledger.state.partition import Path, State
from runbreaker.ledger.state.rows import Key, Run
from runbreaker.schemas.answers import RefusalCode

_CLOSED: Final[dict[str, RefusalCode]] = {
    "tripped": "budget_exceeded",
    "expired": "run_expired",
    "stopped": "run_stopped",
    "finished": "run_stopped",
}
_TRIPPED: Final[dict[str, RefusalCode]] = {"loop": "loop_detected", "max_calls": "max_calls"}


class Refuse(NamedTuple):
    """`run` or `status` is the limit that refuses, if one does. `needed` is the least hold that did not fit."""

    code: RefusalCode
    reason: str = ""
    run: Run | None = None
    status: CapStatus | None = None
    needed: int = 0


def key_barred(state: State, key: Key) -> Refuse | None:
    if key.entry.works_at(state.head.now):
        return None
    return Refuse("invalid_api_key", "" if key.entry.revoked_at else "key_expired")


def barred(state: State, path: Path) -> Refuse | None:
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
