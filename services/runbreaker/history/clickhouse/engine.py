"""Reads, inserts and commands, run on a few threads so that none blocks the event loop."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, Protocol, TypeVar

from clickhouse_connect.driver.client import Client

from runbreaker.history.clickhouse.clients import DirectoryInUseError, HistoryUnavailableError, connect, plain_errors
from runbreaker.history.settings import HistorySettings

T = TypeVar("T")

_READERS: Final = 4
MAX_WAITING_READS: Final = 1000


class Engine(Protocol):
    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes:
        """A query's result in one of ClickHouse's formats."""

    async def insert(self, table: str, lines: bytes) -> None:
        """Store JSON lines in one of the history's tables."""

    async def command(self, sql: str, parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """The settings say how a server's replicas are waited for."""

    async def close(self) -> None: ...


class LocalEngine:
    """Inserts have a thread of their own, so that no slow query or mutation holds up the sink.

    patience is the seconds to wait for a chDB directory that another process, such as a command, has open.
    """

    def __init__(self, settings: HistorySettings, patience: float = 10.0) -> None:
        self._settings = settings
        self._patience = patience
        self._readers = ThreadPoolExecutor(_READERS, "history-read")
        self._writer = ThreadPoolExecutor(1, "history-write")
        self._clients: dict[int, Client] = {}
        self._reads = 0

    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes:
        if self._reads >= MAX_WAITING_READS:
            raise HistoryUnavailableError(f"{MAX_WAITING_READS:,} queries are already waiting for ClickHouse")
        self._reads += 1
        try:
            return await self._run(self._readers, lambda client: client.raw_query(sql, dict(parameters), fmt=form))
        finally:
            self._reads -= 1

    async def insert(self, table: str, lines: bytes) -> None:
        # Whatever a server's profile says, an insert that has returned is stored, and a repeated one is stored again.
        # The switch for the latter differs between ClickHouse's versions, but all of them heed a token.
        how = {"async_insert": 0, "insert_deduplication_token": secrets.token_hex(16)}
        await self._run(
            self._writer, lambda client: client.raw_insert(f"runbreaker.{table}", None, lines, how, "JSONEachRow")
        )

    async def command(self, sql: str, parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        await self._run(self._readers, lambda client: client.command(sql, dict(parameters), settings=dict(settings)))

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)
        while self._clients:
            self._clients.popitem()[1].close()

    async def _run(self, pool: ThreadPoolExecutor, call: Callable[[Client], T]) -> T:
        with plain_errors(self._settings):
            return await asyncio.get_running_loop().run_in_executor(pool, lambda: call(self._client()))

    def _client(self) -> Client:
        thread, deadline = threading.get_ident(), time.monotonic() + self._patience
        while thread not in self._clients:
            try:
                self._clients[thread] = connect(self._settings)
            except DirectoryInUseError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.25)
        return self._clients[thread]
