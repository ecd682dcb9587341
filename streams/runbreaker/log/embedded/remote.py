"""The log of a running `runbreaker up`, as another process on the same machine sees it."""

import asyncio
import fcntl
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from runbreaker.log.directory import Directory
from runbreaker.log.embedded.frames import Kind, read_frame, socket_link, write_frame
from runbreaker.log.interface import LogUnavailableError, OnAnswers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.errors import SetupError


def is_running(data: Path) -> bool:
    """Whether a host has this directory. Its lock tells; its socket's link might be a copy, or left by a crash."""
    try:
        with (data / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RemoteLog:
    partitions = 1
    settle_linger = 0.0

    def __init__(self, data: Path) -> None:
        self.directory = Directory()
        self._data = data
        self._unanswered: deque[asyncio.Future[None]] = deque()
        self._lost_at = 0.0

    async def start(self, sender: str, reply_to: int, on_answers: OnAnswers) -> None:
        try:
            reader, self._writer = await asyncio.open_unix_connection(str(socket_link(self._data).readlink()))
        except OSError as error:
            raise SetupError(
                f"The ledger in {self._data} does not answer: {error.strerror}. "
                "Run this as the same user as `runbreaker up`, on its machine, once it has started."
            ) from None
        self._reading = asyncio.create_task(self._read(reader, on_answers))
        await self.refresh_directory()

    def append(self, partition: int, record: Commands) -> asyncio.Future[None]:
        return self._send("append", COMMANDS.encode(record))

    async def refresh_directory(self) -> None:
        await self._send("sync")

    def silent_for(self) -> float:
        return self._lost_at and time.monotonic() - self._lost_at

    async def stop(self) -> None:
        self._writer.close()
        await self._reading

    def _send(self, kind: Kind, payload: bytes = b"") -> asyncio.Future[None]:
        logged = asyncio.get_running_loop().create_future()
        self._unanswered.append(logged)
        if self._lost_at:
            self._resolve("the ledger has stopped")
        else:
            write_frame(self._writer, kind, payload=payload)
        return logged

    def _resolve(self, problem: str) -> None:
        logged = self._unanswered.popleft()
        if logged.cancelled():
            return
        if problem:
            logged.set_exception(LogUnavailableError(problem))
        else:
            logged.set_result(None)

    async def _read(self, reader: asyncio.StreamReader, on_answers: OnAnswers) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, text, payload = await read_frame(reader)
                if kind == "logged":
                    self._resolve(text)
                elif kind == "answers":
                    on_answers(0, ANSWERS.decode(payload).answers)
                else:
                    self.directory.apply(text, DIRECTORY.decode(payload).entry if payload else None)
        self._lost_at = time.monotonic()
        while self._unanswered:
            self._resolve("the ledger has stopped")
