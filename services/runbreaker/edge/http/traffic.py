"""The requests under way and their limits. One sweep enforces every deadline, which costs less than a timer each."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Final

from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.http.aiohttp_internals import report_garbling
from runbreaker.edge.http.fairness import Shares
from runbreaker.edge.settings import MIB, EdgeSettings

if TYPE_CHECKING:
    from runbreaker.edge.auth.caller import Caller
    from runbreaker.edge.upstream.posting import Reply

_ROOM_POLL_SECONDS: Final = 0.05
_SHARES_SECONDS: Final = 0.1


class Interruption(Enum):
    HUNG_UP = auto()
    OVERDUE = auto()
    STOPPING = auto()
    GAVE_WAY = auto()


class Exchange:
    """One request, from its headers to the end of its reply.

    An interruption reaches the handler as a CancelledError; `interruption` then says why.
    """

    __slots__ = (
        "admitting",
        "buffered",
        "caller",
        "check_body",
        "deadline",
        "interruption",
        "outlives_caller",
        "reply",
        "request",
        "task",
        "traffic",
    )

    def __init__(self, traffic: "Traffic", request: web.BaseRequest) -> None:
        self.traffic = traffic
        self.request = request
        self.caller: Caller | None = None
        self.reply: Reply | None = None
        self.task = asyncio.current_task()
        self.deadline = inf
        self.buffered = 0
        self.admitting = False
        self.outlives_caller = False
        self.interruption: Interruption | None = None
        self.check_body: Callable[[bytes, bool], Awaitable[None]] | None = None  # see `read_body`

    @property
    def groups(self) -> tuple[str, ...]:
        caller = self.caller
        return (caller.key.org_id, caller.key.id, caller.run.id) if caller else ()

    def allow(self, seconds: float) -> None:
        """Interrupt the next step if it takes longer than this."""
        self.deadline = monotonic() + seconds

    def interrupt(self, why: Interruption) -> None:
        if self.task is not None:
            self.interruption = why
            self.deadline = inf
            self.task.cancel()

    def hang_up(self) -> None:
        if not self.outlives_caller:
            self.interrupt(Interruption.HUNG_UP)

    def reserve(self, size: int) -> None:
        """Count memory that is about to be used, or refuse. Alone, a request always has room."""
        traffic = self.traffic
        # Large bodies leave a quarter free, so that a few of them cannot shut out every ordinary call.
        room = traffic.max_buffered if self.buffered + size <= MIB else traffic.max_buffered * 3 // 4
        while size and traffic.buffered + size > room and traffic.buffered > self.buffered:
            if not traffic.make_way(self, size):
                raise traffic.out_of_memory()
        self.count(size)

    async def wait_for_room(self) -> None:
        """For a reply, which is paid for and so is slowed, never refused. One may overdraw, so that all get through."""
        traffic = self.traffic
        while traffic.buffered > traffic.max_buffered * 3 // 4 and traffic.overdrawn is not self:
            if traffic.overdrawn not in traffic.exchanges:
                traffic.overdrawn = self
                return
            await asyncio.sleep(_ROOM_POLL_SECONDS)

    def count(self, size: int) -> None:
        """Count memory that cannot be refused, such as a reply that is already paid for. Negative gives it back."""
        self.buffered += size
        self.traffic.buffered += size

    def close(self) -> None:
        self.traffic.buffered -= self.buffered
        self.buffered = 0
        if self.reply is not None:
            self.reply.close()  # if it is unfinished, this cancels it at the provider
        self.task = self.reply = self.check_body = None
        self.traffic.exchanges.pop(self, None)


class Traffic:
    def __init__(self, settings: EdgeSettings) -> None:
        self.settings = settings
        self.max_buffered = settings.max_buffered_mib * MIB
        self.exchanges: dict[Exchange, None] = {}  # oldest first
        self.buffered = 0
        self.overdrawn: Exchange | None = None
        self.starting = False
        self.draining = False
        self._waiting: Shares[Exchange] | None = None
        self._waiting_at = 0.0

    def open(self, request: web.BaseRequest) -> Exchange:
        if self.draining:
            raise refusals.SHUTTING_DOWN()
        if len(self.exchanges) >= self.settings.max_calls:
            raise refusals.OVERLOADED(limit=f"{self.settings.max_calls:,} requests under way")
        exchange = Exchange(self, request)
        self.exchanges[exchange] = None
        return exchange

    def make_way(self, exchange: Exchange, size: int) -> bool:
        """Turn away one waiting call of whoever has more than their share of memory. False if nobody has."""
        now = monotonic()
        if self._waiting is None or now > self._waiting_at + _SHARES_SECONDS:
            # Counted only when memory is short, and not for each request even then.
            self._waiting, self._waiting_at = Shares(), now
            for each in self.exchanges:
                if each.admitting and each.buffered:
                    self._waiting.add(each.groups, each, each.buffered)
        waiter = self._waiting.take_for(exchange.groups, exchange.buffered + size)
        if waiter is not None and waiter.admitting and waiter.interruption is None:
            waiter.count(-waiter.buffered)
            waiter.interrupt(Interruption.GAVE_WAY)
        return waiter is not None

    def out_of_memory(self) -> refusals.RefusedError:
        return refusals.OVERLOADED(limit=f"{self.settings.max_buffered_mib:,} MiB of bodies in memory")

    def sweep(self, now: float) -> None:
        self._waiting = None
        for exchange in self.exchanges:
            if now > exchange.deadline:
                exchange.interrupt(Interruption.OVERDUE)
            elif exchange.reply is not None:
                report_garbling(exchange.reply)
