"""A limit is a run's budget or an armed cap. This lists those that a call is under, and tests a hold against one."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from runbreaker.ledger.caps.accounts import CapStatus, statuses
from runbreaker.ledger.runs.refusals import Refuse
from runbreaker.ledger.state.names import run_scope
from runbreaker.ledger.state.partition import MAX_TOTAL, Path, State
from runbreaker.ledger.state.rows import Call, Run
from runbreaker.schemas.answers import RefusalCode
from runbreaker.schemas.fields import Mode


class Limit(NamedTuple):
    """`line` is its amount, and `certain` its spend without what dead edges left. Calls wait for it at `scope`."""

    scope: str
    mode: Mode
    line: int
    spent: int
    certain: int
    held: int
    run: Run | None = None
    status: CapStatus | None = None

    def refuses(self, code: RefusalCode, reason: str = "", needed: int = 0) -> Refuse:
        return Refuse(code, reason, self.run, self.status, min(needed, MAX_TOTAL))


def limits_of(state: State, path: Path, call: Call) -> Iterator[Limit]:
    """The run, its ancestors, and then the caps of the key, the tags and the organization."""
    for run in path.runs:
        certain = run.spent - run.doubtful
        yield Limit(run_scope(run.org_id, run.id), run.mode, run.budget, run.spent, certain, run.held, run)
    for holder in () if call.quote.free else path.accounts:
        for each in statuses(state, path.org, holder) if holder.caps else ():
            if each.cap.armed:
                yield Limit(
                    holder.scope, each.cap.mode, each.cap.limit, each.spent, each.certain, each.held, None, each
                )


def judge(limit: Limit, hold: int) -> Literal["reached", "unverifiable", "loose", "full", "fits"]:
    if limit.certain >= limit.line:
        return "reached"
    if limit.spent >= limit.line:
        return "unverifiable"
    if limit.mode == "loose":
        return "loose"
    needed = hold if limit.mode == "strict" else 1
    return "full" if limit.spent + limit.held + needed > limit.line else "fits"


def headroom(path: Path) -> int:
    return MAX_TOTAL - path.org.account.spent - path.org.account.held
