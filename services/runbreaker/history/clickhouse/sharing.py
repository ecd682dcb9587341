"""chDB allows one process in a directory, so a console lets commands use its engine through Unix sockets there.

`sql.sock` takes read-only SQL. `engine.sock` takes what `verify`, `rebuild` and `migrate` need. Only the user who runs
the console can connect.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from runbreaker.history.clickhouse.adhoc import MAX_STATEMENT, Rows, run_query
from runbreaker.history.clickhouse.clients import HistoryUnavailableError, QueryError
from runbreaker.history.clickhouse.database import Database
from runbreaker.log import rpc

logger = logging.getLogger(__name__)

SQL_SOCKET: Final = "sql.sock"
ENGINE_SOCKET: Final = "engine.sock"
MAX_QUERIES: Final = 8


class _Query(Struct, tag=True):
    sql: str
    seconds: int


class _Read(Struct, tag=True):
    sql: str
    form: str
    parameters: dict[str, Any]


class _Insert(Struct, tag=True):
    table: str
    lines: bytes


class _Command(Struct, tag=True):
    sql: str
    parameters: dict[str, Any]


_Request = _Query | _Read | _Insert | _Command


class Sharing:
    """Does nothing for a ClickHouse server, which commands reach by themselves."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._servers: list[rpc.Server[_Request]] = []
        self._queries = 0

    async def start(self) -> None:
        """Call once the database is migrated. We then hold the engine, so whoever left a socket here is gone."""
        directory = self._database.directory
        if directory is None:
            return
        try:
            for name, server in (
                (SQL_SOCKET, rpc.Server(_Query, self._handle, 2 * MAX_STATEMENT)),
                (ENGINE_SOCKET, rpc.Server(_Request, self._handle)),
            ):
                await server.start(directory / name)
                self._servers.append(server)
        except OSError as error:  # some shared and network file systems have no sockets
            logger.warning("sql, verify and rebuild will work only while this is stopped: %s: %s", directory, error)

    async def stop(self) -> None:
        """Call before the database is closed."""
        for server in self._servers:
            await server.stop()

    async def _handle(self, request: _Request) -> AsyncGenerator[Rows | bytes, None]:
        engine = self._database.engine
        try:
            match request:
                case _Query():
                    async with aclosing(self._query(request)) as blocks:
                        async for rows in blocks:
                            yield rows
                case _Read():
                    yield await engine.read(request.sql, request.form, request.parameters)
                case _Insert():
                    await engine.insert(request.table, request.lines)
                case _Command():
                    await engine.command(request.sql, request.parameters, {})
        except HistoryUnavailableError as error:
            raise rpc.CallError(str(error)) from None

    async def _query(self, query: _Query) -> AsyncGenerator[Rows, None]:
        if self._queries >= MAX_QUERIES:
            raise QueryError(
                f"The console is already running {MAX_QUERIES} such queries. Try again when one has ended."
            )
        self._queries += 1
        try:
            async with aclosing(run_query(self._database.settings, query.sql, query.seconds)) as blocks:
                async for rows in blocks:
                    yield rows
        finally:
            self._queries -= 1


class SharedEngine:
    """The engine of the console that runs in a directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def is_up(self) -> bool:
        return rpc.is_listening(self._directory / SQL_SOCKET)

    async def query(self, sql: str, seconds: int) -> AsyncGenerator[Rows, None]:
        async with self._client(SQL_SOCKET) as client, aclosing(client.stream(_Query(sql, seconds), Rows)) as blocks:
            async for rows in blocks:
                yield rows

    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes:
        return await self._call(_Read(sql, form, dict(parameters)))

    async def insert(self, table: str, lines: bytes) -> None:
        await self._call(_Insert(table, lines))

    async def command(self, sql: str, parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """chDB has no replicas, so the settings are left out."""
        await self._call(_Command(sql, dict(parameters)))

    async def close(self) -> None:
        """No connection outlives its request."""

    async def _call(self, request: _Request) -> bytes:
        async with self._client(ENGINE_SOCKET) as client:
            return await client.call(request)

    @asynccontextmanager
    async def _client(self, name: str) -> AsyncIterator[rpc.Client]:
        try:
            with closing(await rpc.Client.connect(self._directory / name)) as client:
                yield client
        except rpc.NoAnswerError as error:
            raise HistoryUnavailableError(f"The console in {self._directory} did not answer: {error}.") from None
        except rpc.CallError as error:
            raise QueryError(str(error)) from None
