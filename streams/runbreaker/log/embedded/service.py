"""How the console and operators' commands reach the embedded ledger: the calls, and the host's end of them."""

import asyncio
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct

from runbreaker.log import rpc
from runbreaker.log.interface import LogUnavailableError, OnAnswers
from runbreaker.schemas.answers import Answer, Answers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.directory import DirectoryRow, Entry

_FLUSH_SECONDS: Final = 1.0


class Follow(Struct, tag=True):
    """Subscribes a sender. It gets the whole directory and `Synced`, then each changed row and each of its answers."""

    sender: str


class Sync(Struct, tag=True):
    """Queues `Synced` on the sender's Follow. When that arrives, the sender has had every earlier update."""

    sender: str


class Append(Struct, tag=True):
    record: bytes


class Row(Struct, tag=True):
    name: str
    entry: bytes | None


class Answered(Struct, tag=True):
    answers: bytes


class Synced(Struct, tag=True):
    pass


Update = Row | Answered | Synced
_Request = Follow | Sync | Append


def socket_link(data: Path) -> Path:
    """A symbolic link to the socket, which lives elsewhere because some file systems cannot hold one."""
    return data / "ledger.socket"


class LedgerService:
    """Only the user who runs the host can connect. `missed` has the answers for senders that have yet to."""

    def __init__(
        self,
        data: Path,
        append: Callable[[Commands], Awaitable[None]],
        listeners: dict[str, OnAnswers],
        missed: dict[str, list[Answer]],
        directory: Callable[[], Iterable[tuple[str, Entry | None]]],
    ) -> None:
        self._link = socket_link(data)
        self._append = append
        self._listeners = listeners
        self._missed = missed
        self._directory = directory
        self._followers: dict[str, asyncio.Queue[Update]] = {}
        self._server = rpc.Server(_Request, self._handle)

    async def start(self) -> None:
        # A link found here may have been copied with the directory, from a host that still runs. Its target stays.
        self._link.unlink(missing_ok=True)
        self._folder = tempfile.TemporaryDirectory(prefix="runbreaker-")
        path = Path(self._folder.name) / "ledger"
        await self._server.start(path)
        self._link.symlink_to(path)

    async def stop(self) -> None:
        self._link.unlink(missing_ok=True)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while not all(updates.empty() for updates in self._followers.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        await self._server.stop()
        self._folder.cleanup()

    def publish(self, name: str, entry: Entry | None) -> None:
        for updates in self._followers.values():
            updates.put_nowait(_row(name, entry))

    async def _handle(self, request: _Request) -> AsyncGenerator[Update, None]:
        match request:
            case Append():
                try:
                    await self._append(COMMANDS.decode(request.record))
                except LogUnavailableError as error:
                    raise rpc.CallError(str(error)) from None
            case Sync():
                if request.sender in self._followers:
                    self._followers[request.sender].put_nowait(Synced())
            case Follow():
                updates = self._follow(request.sender)
                try:
                    while True:
                        yield await updates.get()
                finally:
                    del self._listeners[request.sender], self._followers[request.sender]

    def _follow(self, sender: str) -> asyncio.Queue[Update]:
        updates = self._followers[sender] = asyncio.Queue()
        for row in self._directory():
            updates.put_nowait(_row(*row))
        updates.put_nowait(Synced())

        def on_answers(partition: int, answers: Sequence[Answer]) -> None:
            updates.put_nowait(Answered(ANSWERS.encode(Answers(partition, list(answers)))))

        if missed := self._missed.pop(sender, None):
            on_answers(0, missed)
        self._listeners[sender] = on_answers
        return updates


def _row(name: str, entry: Entry | None) -> Row:
    return Row(name, DIRECTORY.encode(DirectoryRow(entry)) if entry else None)
