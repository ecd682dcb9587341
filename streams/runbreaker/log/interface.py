"""What an edge, a console and the history need of a log. Kafka and the embedded log each provide it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from runbreaker.log.directory import Directory
from runbreaker.schemas.answers import Answer
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.events import Events

OnAnswers = Callable[[int, Sequence[Answer]], None]


class LogUnavailableError(Exception):
    """The log or the ledger did not answer. A command that was sent may still take effect."""


class Log(Protocol):
    """One sender's connection to the command log, its answers and the directory. Use it through a Link."""

    partitions: int
    directory: Directory

    async def start(self, sender: str, reply_to: int, on_answers: OnAnswers) -> None:
        """Connect and read the directory to its end. From then on, `on_answers(partition, answers)` is called."""

    def append(self, partition: int, record: Commands) -> Awaitable[object]:
        """Completes once the log has the record for good. Raises LogUnavailableError if it may not have it."""

    async def refresh_directory(self) -> None:
        """Read all that the directory held when this was called, or raise LogUnavailableError."""

    def silent_for(self) -> float:
        """Seconds since the answers and the directory were both last known to be in reach. Infinite if never again."""

    async def stop(self) -> None: ...


class EventFeed(Protocol):
    """The ledger's events, at least once, from where they were last committed. Consoles share the work."""

    async def start(self) -> None: ...

    async def poll(self, timeout: float) -> list[Events]:
        """The next records, or none after `timeout` seconds."""

    async def commit(self) -> None:
        """Everything polled so far is stored and need not come again."""

    def owns(self, org_id: str) -> bool:
        """Whether this process is the one that is fed that organization's events just now."""

    async def lag(self) -> int:
        """Records not yet polled."""

    async def stop(self) -> None: ...
