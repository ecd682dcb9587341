"""The log of a running `runbreaker up`, as another process on the same machine sees it."""

import asyncio
import fcntl
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from runbreaker.log import rpc
from runbreaker.log.directory import Directory
from runbreaker.log.embedded.service import Answered, Append, Follow, Row, Sync, Synced, Update, socket_link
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

    def __init__(self, data: Path, directory: Directory | None = None) -> None:
        self.directory = directory or Directory()
        self._data = data
        self._syncs: deque[asyncio.Event] = deque()
        self._lost_at = 0.0

    async def start(self, sender: str, reply_to: int, on_answers: OnAnswers) -> None:
        self._sender = sender
        try:
            path = socket_link(self._data).readlink()
            self._updates, self._calls = await rpc.Client.connect(path), await rpc.Client.connect(path)
            self._syncs.append(synced := asyncio.Event())
            self.following = asyncio.create_task(self._follow(on_answers))
            await synced.wait()
            if self._lost_at:
                await self.following
        except (OSError, rpc.NoAnswerError) as error:
            raise SetupError(
                f"The ledger in {self._data} does not answer: {getattr(error, 'strerror', error)}. "
                "Run this as the same user as `runbreaker up`, on its machine, once it has started."
            ) from None

    async def append(self, partition: int, record: Commands) -> None:
        await self._call(Append(COMMANDS.encode(record)))

    async def refresh_directory(self) -> None:
        self._syncs.append(synced := asyncio.Event())
        await self._call(Sync(self._sender))
        await synced.wait()
        if self._lost_at:
            raise LogUnavailableError("the ledger has stopped")

    def silent_for(self) -> float:
        return self._lost_at and time.monotonic() - self._lost_at

    async def stop(self) -> None:
        self._calls.close()
        self._updates.close()
        with suppress(rpc.NoAnswerError):
            await self.following

    async def _call(self, request: Struct) -> None:
        # A caller that gives up must not take the connection with it.
        call = asyncio.ensure_future(self._calls.call(request))
        call.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.shield(call)
        except rpc.NoAnswerError:
            raise LogUnavailableError("the ledger has stopped") from None
        except rpc.CallError as error:
            raise LogUnavailableError(str(error)) from None

    async def _follow(self, on_answers: OnAnswers) -> None:
        try:
            async for update in self._updates.stream(Follow(self._sender), Update):
                match update:
                    case Answered():
                        on_answers(0, ANSWERS.decode(update.answers).answers)
                    case Row():
                        self.directory.apply(
                            update.name, DIRECTORY.decode(update.entry).entry if update.entry else None
                        )
                    case Synced():
                        self._syncs.popleft().set()
        finally:
            self._lost_at = time.monotonic()
            self._calls.close()
            while self._syncs:
                self._syncs.popleft().set()
