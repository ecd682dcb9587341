"""The commands on their way to one partition. They keep their order, and are kept until the log has them."""

from collections import deque
from collections.abc import Callable
from typing import Final

from runbreaker.schemas.commands import Command

# Keeps a record near Kafka's default limit of 1 MB even when each command carries all the text it may.
MAX_RECORD_COMMANDS: Final = 64

Outgoing = list[tuple[Command, Callable[[], None] | None]]
"""One record's commands, each with what to do once the log has it."""


class Outbox:
    """Has no I/O. `on_put()` tells whoever writes to the log that there is something to `take`."""

    __slots__ = ("_queue", "on_put", "size")

    def __init__(self) -> None:
        self.on_put: Callable[[], None] = lambda: None
        self._queue: deque[tuple[Command, Callable[[], None] | None]] = deque()
        self.size = 0  # the commands that the log has yet to take, those under way included

    def put(self, command: Command, on_logged: Callable[[], None] | None = None) -> None:
        self._queue.append((command, on_logged))
        self.size += 1
        self.on_put()

    def take(self) -> Outgoing:
        """The next record's commands, if any. Hand them to `logged` or to `put_back`."""
        return [self._queue.popleft() for _ in range(min(len(self._queue), MAX_RECORD_COMMANDS))]

    def logged(self, outgoing: Outgoing) -> None:
        self.size -= len(outgoing)
        for _, on_logged in outgoing:
            if on_logged is not None:
                on_logged()

    def put_back(self, outgoing: Outgoing) -> None:
        """The log may or may not have them. The ledger ignores repeats, so they go again."""
        self._queue.extendleft(reversed(outgoing))
