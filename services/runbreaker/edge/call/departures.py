"""Streams that their callers have left, and that are read on to their usage where no estimate would be good."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from time import monotonic
from typing import Final, NamedTuple

import aiohttp

from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.call.settlement import Settlement
from runbreaker.edge.http.aiohttp_internals import read_reply
from runbreaker.edge.http.traffic import Exchange
from runbreaker.metering.pricing.estimates import AIM
from runbreaker.metering.request import PricedRequest

BRIEF_SECONDS: Final = 5.0
LONG_SECONDS: Final = 120.0
_MOST_UNMEASURED: Final = 10_000

_Name = tuple[str, str]


class _Patience(NamedTuple):
    """Reading ends after so long, after so long a silence, or once the call is seen to cost more than this."""

    seconds: float
    silence: float
    cost: int | None = None


class Departures:
    """Reading on pays for whatever more the model makes, so it is brief unless much depends on the usage."""

    def __init__(self) -> None:
        self._open: defaultdict[_Name, set[asyncio.Future[None]]] = defaultdict(set)
        # Callers whose input at the provider a brief read failed to measure, oldest first.
        self._unmeasured: dict[_Name, None] = {}

    async def wait(self, caller: Caller) -> None:
        """A call with no ceiling may cost far more than it holds, so its caller's next call waits to learn that."""
        if self._open and (unsettled := self._open.get(_name(caller))):
            await asyncio.wait(unsettled.copy(), timeout=BRIEF_SECONDS)

    async def read_on(
        self,
        exchange: Exchange,
        caller: Caller,
        call: PricedRequest,
        settlement: Settlement,
        opening: Awaitable[bytes] | None = None,
    ) -> None:
        """Settle the call if it is worth reading on. `opening` gives the first bytes of a reply that has not begun."""
        name, meter = _name(caller), settlement.meter
        unknown = call.input_unknown and not (meter and meter.knows_input)
        if unknown:
            # Once is a Ctrl-C. An agent that leaves every stream must not stay on guesses.
            seconds = LONG_SECONDS if name in self._unmeasured else BRIEF_SECONDS
            patience = _Patience(seconds, seconds)
            self._unmeasured[name] = None
            if len(self._unmeasured) > _MOST_UNMEASURED:
                del self._unmeasured[next(iter(self._unmeasured))]
        elif meter and meter.overcharged:
            # An answer that runs on would cost more than its usage can save.
            patience = _Patience(LONG_SECONDS, BRIEF_SECONDS, meter.spent() + meter.bill().cost // AIM)
        elif meter and (meter.answered or call.must_show_reasoning):
            patience = _Patience(BRIEF_SECONDS, BRIEF_SECONDS)
        else:
            return
        exchange.outlives_caller = True
        with self._pending(name) if call.quote.unbounded else nullcontext():
            await _read(exchange, settlement, opening, patience)
            meter = settlement.meter
            if unknown and meter and meter.knows_input:
                self._unmeasured.pop(name, None)
            await settlement.settle("served" if meter and meter.finished else "hung_up")

    @contextmanager
    def _pending(self, name: _Name) -> Iterator[None]:
        settled = asyncio.get_running_loop().create_future()
        self._open[name].add(settled)
        try:
            yield
        finally:
            settled.set_result(None)
            self._open[name].discard(settled)
            if not self._open[name]:
                del self._open[name]


async def _read(
    exchange: Exchange, settlement: Settlement, opening: Awaitable[bytes] | None, patience: _Patience
) -> None:
    whole, until = False, monotonic() + patience.seconds
    with suppress(asyncio.CancelledError, aiohttp.ClientError):
        exchange.allow(patience.silence)
        first = await opening if opening is not None else b""
        meter, reply = settlement.meter, exchange.reply
        while meter and reply and (patience.cost is None or meter.spent() <= patience.cost):
            if meter.done or not (chunk := first or await read_reply(reply)):
                whole = True
                break
            first = b""
            meter.feed(chunk)
            exchange.allow(min(patience.silence, until - monotonic()))
    if settlement.meter is not None:
        settlement.meter.cut_off = not whole
        settlement.meter.end()


def _name(caller: Caller) -> _Name:
    return caller.key.org_id, caller.run.id or caller.key.id
