"""The commands on their way to one partition. They keep their order, and are kept until the log has them."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Final

from runbreaker.log.interface import LogUnavailableError
from runbreaker.schemas.commands import Command

# Keeps a record near Kafka's default limit of 1 MB even when each command carries all the text it may.
MAX_RECORD_COMMANDS: Final = 64
_RETRY_SECONDS: Final = 0.2

logger = logging.getLogger(__name__)


class Outbox:
    """Commands that wait at the same moment travel in one record, and one record is under way at a time."""

    def __init__(self, append: Callable[[list[Command]], Awaitable[object]]) -> None:
        self._append = append
        self._loop = asyncio.get_running_loop()
        self._queue: deque[tuple[Command, Callable[[], None] | None]] = deque()
        self._sending = 0
        self._scheduled = False
        self._lingering: asyncio.TimerHandle | None = None
        self._failing = False
        self._closed = False

    def __len__(self) -> int:
        return len(self._queue)

    def put(self, command: Command, on_logged: Callable[[], None] | None = None, linger: float = 0) -> None:
        self._queue.append((command, on_logged))
        if self._scheduled or self._sending:
            return
        if not linger:
            self._scheduled = True
            self._loop.call_soon(self._send)
        elif self._lingering is None:
            self._lingering = self._loop.call_later(linger, self._send)

    def close(self) -> None:
        self._closed = True

    def _send(self) -> None:
        self._scheduled = False
        if self._lingering is not None:
            self._lingering.cancel()
            self._lingering = None
        if self._sending or self._closed or not self._queue:
            return
        commands = [command for command, _ in islice(self._queue, MAX_RECORD_COMMANDS)]
        self._sending = len(commands)
        sent = asyncio.ensure_future(self._append(commands), loop=self._loop)
        if sent.done():
            self._sent(sent)
        else:
            sent.add_done_callback(self._sent)

    def _sent(self, sent: asyncio.Future[object]) -> None:
        count, self._sending = self._sending, 0
        error = LogUnavailableError("the send was cancelled") if sent.cancelled() else sent.exception()
        if error is not None:
            if not self._failing and not self._closed:
                logger.warning("The log takes no commands; keeping them and trying again: %s", error)
            self._failing = self._scheduled = True
            self._loop.call_later(_RETRY_SECONDS, self._send)
            return
        self._failing = False
        for _ in range(count):
            on_logged = self._queue.popleft()[1]
            if on_logged is not None:
                on_logged()
        if self._queue:
            self._scheduled = True
            self._loop.call_soon(self._send)
