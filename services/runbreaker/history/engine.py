"""clickhouse-connect on a few threads. The same calls serve a ClickHouse server and the in-process chDB engine."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, Protocol, TypeVar

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError

from runbreaker.history.settings import HistorySettings

T = TypeVar("T")

_READERS: Final = 4


class HistoryUnavailableError(Exception):
    """ClickHouse did not answer, or could not do what was asked. An insert may still have taken effect."""


class QueryError(HistoryUnavailableError):
    """ClickHouse answered with an error."""


class Engine(Protocol):
    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes: ...

    async def insert(self, table: str, lines: bytes) -> None: ...

    async def command(self, sql: str, parameters: Mapping[str, Any]) -> None: ...

    async def close(self) -> None: ...


def connect(settings: HistorySettings) -> Client:
    if settings.directory is not None:
        settings.directory.mkdir(parents=True, exist_ok=True)
        return clickhouse_connect.get_client(interface="chdb", path=str(settings.directory))
    return clickhouse_connect.get_client(dsn=settings.dsn, interface=settings.dsn.partition(":")[0].lower())


class LocalEngine:
    """Writes have a thread of their own, so that slow reads never hold up the sink."""

    def __init__(self, settings: HistorySettings) -> None:
        self._settings = settings
        self._readers = ThreadPoolExecutor(_READERS, "history-read")
        self._writer = ThreadPoolExecutor(1, "history-write")
        self._clients: dict[int, Client] = {}
        self._connecting = threading.Lock()

    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes:
        return await self._run(self._readers, lambda client: client.raw_query(sql, dict(parameters), fmt=form))

    async def insert(self, table: str, lines: bytes) -> None:
        await self._run(
            self._writer, lambda client: client.raw_insert(f"runbreaker.{table}", None, lines, fmt="JSONEachRow")
        )

    async def command(self, sql: str, parameters: Mapping[str, Any]) -> None:
        await self._run(self._writer, lambda client: client.command(sql, dict(parameters)))

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)
        while self._clients:
            self._clients.popitem()[1].close()

    async def _run(self, pool: ThreadPoolExecutor, call: Callable[[Client], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, lambda: call(self._client()))
        except (OperationalError, OSError) as error:
            raise HistoryUnavailableError(f"ClickHouse at {self._settings.address} is out of reach: {error}") from error
        except ClickHouseError as error:
            raise QueryError(str(error)) from error

    def _client(self) -> Client:
        thread = threading.get_ident()
        if thread not in self._clients:
            with self._connecting:
                self._clients[thread] = connect(self._settings)
        return self._clients[thread]
