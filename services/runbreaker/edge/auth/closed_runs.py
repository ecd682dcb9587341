"""Refuses a closed run's retries without asking the ledger, since a closed run never opens again, and counts them."""

import asyncio
from time import monotonic
from typing import Final

from runbreaker.edge.admission import tell
from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.refusals import RefusedError
from runbreaker.log.link import Link
from runbreaker.schemas.commands import CountRefusals
from runbreaker.schemas.fields import MAX_CALLS

RECEIPTED: Final = 10  # refusals that the ledger gives itself, each with a receipt
COUNT_SECONDS: Final = 60.0
MOST_RUNS: Final = 10_000
# Many loops on one run would otherwise take all of an edge's time, however cheap each answer is.
REFUSALS_A_SECOND: Final = 2000
_LONGEST_PAUSE: Final = 1.0
_OF_ONE_REQUEST: Final = "x-recovea-run-clamp-reason"


class _Closed:
    __slots__ = ("free_at", "headers", "kind", "receipted", "sentence", "uncounted")

    def __init__(self) -> None:
        self.receipted = self.uncounted = 0
        self.free_at = 0.0

    def learn(self, refused: RefusedError) -> None:
        self.receipted += 1
        self.kind, self.sentence = refused.refusal, refused.sentence
        self.headers = {name: value for name, value in refused.headers.items() if name != _OF_ONE_REQUEST}


class ClosedRuns:
    """A run is remembered with the key and token that met it, so nobody is told what the ledger would not tell them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._runs: dict[tuple[str, str, str, str], _Closed] = {}  # oldest first

    def learn(self, caller: Caller, refused: RefusedError) -> None:
        if refused.for_good:
            closed = self._runs.setdefault(_name(caller), _Closed())
            closed.learn(refused)
            if len(self._runs) > MOST_RUNS:
                oldest = next(iter(self._runs))
                self._report(oldest, self._runs.pop(oldest))

    def refusal_for(self, caller: Caller) -> RefusedError | None:
        closed = self._runs.get(_name(caller)) if self._runs else None
        if closed is None or closed.receipted < RECEIPTED:
            return None
        closed.uncounted += 1
        now = monotonic()
        closed.free_at = min(max(closed.free_at + 1 / REFUSALS_A_SECOND, now - _LONGEST_PAUSE), now + _LONGEST_PAUSE)
        refused = RefusedError(closed.kind, closed.sentence)
        refused.headers, refused.pause = dict(closed.headers), max(closed.free_at - now, 0)
        return refused

    async def keep_counting(self) -> None:
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            await self.report()

    async def report(self) -> None:
        """Hand the link each run's count since the last time."""
        for name, closed in self._runs.items():
            self._report(name, closed)
        await asyncio.sleep(0)

    def _report(self, name: tuple[str, str, str, str], closed: _Closed) -> None:
        if count := min(closed.uncounted, MAX_CALLS):
            closed.uncounted -= count
            tell(self._link, CountRefusals(org_id=name[0], key_id=name[1], run_id=name[2], count=count))


def _name(caller: Caller) -> tuple[str, str, str, str]:
    return caller.key.org_id, caller.key.id, caller.run.id, caller.token.hash if caller.token else ""
