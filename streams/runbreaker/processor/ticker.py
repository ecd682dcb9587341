"""Appends a tick when the ledger has something due, since time passes for it only in the log."""

import asyncio
import math
import time
from typing import Final

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.appender import Appender
from runbreaker.schemas.commands import Commands, Tick

_TICK: Final = Commands("ledger", 0, [Tick()])
_RETRY_SECONDS: Final = 1.0
# Makes an idle partition checkpoint now and then. Kafka forgets a transactional id that is silent for a week.
_IDLE_SECONDS: Final = 3600.0


class Ticker:
    """Goes by the broker's clock, learnt from each tick's timestamp, so this machine's may be anything."""

    def __init__(self, appender: Appender, partition: int) -> None:
        self._appender = appender
        self._partition = partition
        self._sending: asyncio.Task[None] | None = None
        self._sent_at = -math.inf
        self._offset: float = math.inf  # of the last tick; until the ledger has passed it, the tick is repeated
        self._skew_ms = 0.0

    def probe(self) -> None:
        """Tick although nothing is due. If the last command was lost on its way here, the tick shows the gap."""
        self._offset = math.inf

    def poll(self, next_offset: int, due: int | None) -> None:
        if self._sending is not None:
            if not self._sending.done():
                return
            self._sending.result()
        now = time.monotonic()
        if next_offset <= self._offset:
            wanted = now - self._sent_at >= _RETRY_SECONDS
        else:
            wanted = (due is not None and due <= now * 1000 + self._skew_ms) or now - self._sent_at >= _IDLE_SECONDS
        if wanted:
            self._sent_at = now
            self._sending = asyncio.create_task(self._send())

    def stop(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    async def _send(self) -> None:
        try:
            self._offset, time_ms = await self._appender.append(self._partition, _TICK)
        except LogUnavailableError:
            self.probe()
        else:
            self._skew_ms = time_ms - time.monotonic() * 1000
