"""Streams that their callers have left, and that are being read on to their usage."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from runbreaker.edge.caller import Caller


class Departures:
    """Such a call may cost far more than it holds, so its caller's next call waits until that is known."""

    def __init__(self) -> None:
        self._open: defaultdict[tuple[str, str], set[asyncio.Future[None]]] = defaultdict(set)

    @contextmanager
    def of(self, caller: Caller) -> Iterator[None]:
        name, settled = _name(caller), asyncio.get_running_loop().create_future()
        self._open[name].add(settled)
        try:
            yield
        finally:
            settled.set_result(None)
            self._open[name].discard(settled)
            if not self._open[name]:
                del self._open[name]

    async def wait(self, caller: Caller) -> None:
        if self._open and (unsettled := self._open.get(_name(caller))):
            await asyncio.wait(unsettled.copy())


def _name(caller: Caller) -> tuple[str, str]:
    return caller.key.org_id, caller.run.id or caller.key.id
