"""Appends a tick when the ledger has something due, since time passes for it only in the log."""

import asyncio
import math
import time
from typing import Final

from runbreaker.log.clock import DOUBT_SECONDS, steady_time
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.appender import Appender
from runbreaker.schemas.commands import Commands, Tick

_TICK: Final = Commands("ledger", 0, [Tick()])
_RETRY_SECONDS: Final = 1.0
_JUMP_SECONDS: Final = 5.0  # more than an append can take
# Makes an idle partition checkpoint now and then. Kafka forgets a transactional id that is silent for a week.
_IDLE_SECONDS: Final = 3600.0


class Ticker:
    """Goes by the broker's clock, learnt from each tick's timestamp, so this machine's may be anything."""

    def __init__(self, appender: Appender, partition: int) -> None:
        self._appender = appender
        self._partition = partition
        self._sending: asyncio.Task[None] | None = None
        self._sent_at = -math.inf
        self._offset: float = math.inf  # of the last tick, which is repeated until the ledger has applied it
        self._skew: float | None = None  # seconds by which the broker's clock is ahead
        self._unsure_until = -math.inf

    def probe(self) -> None:
        """Tick although nothing is due. If the last command was lost on its way here, the tick shows the gap."""
        self._offset = math.inf

    def poll(self, next_offset: int, due: int | None, level: int) -> None:
        if self._sending is not None:
            if not self._sending.done():
                return
            self._sending.result()
        now = time.monotonic()
        if next_offset <= self._offset or now < self._unsure_until:
            wanted = now - self._sent_at >= _RETRY_SECONDS
        else:
            is_due = due is not None and due <= (steady_time() + (self._skew or 0)) * 1000
            wanted = is_due or now - self._sent_at >= _IDLE_SECONDS
        if wanted:
            self._sent_at = now
            self._sending = asyncio.create_task(self._send(level))

    def stop(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    async def _send(self, level: int) -> None:
        try:
            self._offset, time_ms = await self._appender.append(self._partition, _TICK, level)
        except LogUnavailableError:
            self.probe()
        else:
            self._learn(time_ms / 1000 - steady_time())

    def _learn(self, skew: float) -> None:
        """After a jump, tick each second until it has either been undone or outlasted the ledger's doubt."""
        if self._skew is not None and abs(skew - self._skew) > _JUMP_SECONDS:
            self._unsure_until = time.monotonic() + DOUBT_SECONDS + _JUMP_SECONDS
        self._skew = skew
