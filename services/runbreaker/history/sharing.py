"""chDB allows one process in a directory, so a console lets commands use its engine through Unix sockets there.

Whoever may read the directory may send read-only SQL to `sql.sock`. Only its owner may use `engine.sock`, which
`verify`, `rebuild` and `migrate` need. A connection carries one request, and its replies until it is closed.
"""

import asyncio
import logging
import os
import socket
import stat
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import Struct

from runbreaker.history.adhoc import MAX_STATEMENT, Rows, run_query
from runbreaker.history.clients import HistoryUnavailableError, QueryError
from runbreaker.history.database import Database

logger = logging.getLogger(__name__)

SQL_SOCKET: Final = "sql.sock"
ENGINE_SOCKET: Final = "engine.sock"
MAX_QUERIES: Final = 8
_MAX_FRAME: Final = 2**31
_MAX_SOCKET_PATH: Final = 100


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


class _Reply(Struct, omit_defaults=True):
    """Each reply but the last has rows."""

    rows: Rows | None = None
    data: bytes = b""
    error: str = ""


_Request = _Query | _Read | _Insert | _Command


class Sharing:
    """Does nothing for a ClickHouse server, which commands reach by themselves."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._servers: dict[Path, asyncio.Server] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._queries = 0

    async def start(self) -> None:
        """Call once the database is migrated."""
        directory = self._database.directory
        if directory is None:
            return
        readers = stat.S_IMODE(directory.stat().st_mode) & 0o444
        try:
            # Connecting takes the right to write.
            await self._listen(directory / SQL_SOCKET, readers | readers >> 1, _Query, 2 * MAX_STATEMENT)
            await self._listen(directory / ENGINE_SOCKET, 0o600, _Request, _MAX_FRAME)
        except OSError as error:  # some shared and network file systems have no sockets
            logger.warning("sql, verify and rebuild will work only while this is stopped: %s: %s", directory, error)

    async def stop(self) -> None:
        """Call before the database is closed."""
        for path, server in self._servers.items():
            server.close()
            path.unlink(missing_ok=True)
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    async def _listen(self, path: Path, mode: int, kinds: Any, most: int) -> None:
        path.unlink(missing_ok=True)  # we hold the engine, so whoever left this is gone
        with socket.socket(socket.AF_UNIX) as bound, _short(path) as address:
            bound.bind(address)
            path.chmod(mode)  # before it listens
            self._servers[path] = await asyncio.start_unix_server(partial(self._accept, kinds, most), sock=bound.dup())

    def _accept(self, kinds: Any, most: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(kinds, most, reader, writer))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _serve(self, kinds: Any, most: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, EOFError, ValueError, msgspec.DecodeError):
                answering = asyncio.create_task(self._answer(await _receive(reader, kinds, most), writer))
                hung_up = asyncio.create_task(reader.read(1))
                try:
                    await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    answering.cancel()
                    hung_up.cancel()
                    await asyncio.gather(answering, hung_up, return_exceptions=True)
        finally:
            writer.close()

    async def _answer(self, request: _Request, writer: asyncio.StreamWriter) -> None:
        engine, last = self._database.engine, _Reply()
        try:
            match request:
                case _Query():
                    await self._stream(request, writer)
                case _Read():
                    last.data = await engine.read(request.sql, request.form, request.parameters)
                case _Insert():
                    await engine.insert(request.table, request.lines)
                case _Command():
                    await engine.command(request.sql, request.parameters)
        except HistoryUnavailableError as error:
            last.error = str(error)
        await _send(writer, last)

    async def _stream(self, query: _Query, writer: asyncio.StreamWriter) -> None:
        if self._queries >= MAX_QUERIES:
            raise QueryError(
                f"The console is already running {MAX_QUERIES} such queries. Try again when one has ended."
            )
        self._queries += 1
        try:
            async with aclosing(run_query(self._database.settings, query.sql, query.seconds)) as blocks:
                async for rows in blocks:
                    await _send(writer, _Reply(rows))
        finally:
            self._queries -= 1


class SharedEngine:
    """The engine of the console that runs in a directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def is_up(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe, _short(self._directory / SQL_SOCKET) as address:
            return probe.connect_ex(address) == 0

    async def query(self, sql: str, seconds: int) -> AsyncGenerator[Rows, None]:
        async with aclosing(self._ask(SQL_SOCKET, _Query(sql, seconds))) as replies:
            async for reply in replies:
                if reply.rows is not None:
                    yield reply.rows

    async def read(self, sql: str, form: str, parameters: Mapping[str, Any]) -> bytes:
        return await self._call(_Read(sql, form, dict(parameters)))

    async def insert(self, table: str, lines: bytes) -> None:
        await self._call(_Insert(table, lines))

    async def command(self, sql: str, parameters: Mapping[str, Any]) -> None:
        await self._call(_Command(sql, dict(parameters)))

    async def close(self) -> None:
        """No connection outlives its request."""

    async def _call(self, request: _Request) -> bytes:
        return b"".join([reply.data async for reply in self._ask(ENGINE_SOCKET, request)])

    async def _ask(self, name: str, request: _Request) -> AsyncGenerator[_Reply, None]:
        try:
            with _short(self._directory / name) as address:
                reader, writer = await asyncio.open_unix_connection(address)
            try:
                await _send(writer, request)
                while (reply := await _receive(reader, _Reply, _MAX_FRAME)).rows is not None:
                    yield reply
            finally:
                writer.close()
        except (OSError, EOFError) as error:
            cause = "it has stopped" if isinstance(error, EOFError) else error.strerror
            raise HistoryUnavailableError(f"The console in {self._directory} did not answer: {cause}.") from None
        if reply.error:
            raise QueryError(reply.error)
        yield reply


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's address holds only about 100 bytes. A longer path is reached through its open directory."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


async def _send(writer: asyncio.StreamWriter, message: Struct) -> None:
    body = msgspec.msgpack.encode(message)
    writer.writelines([len(body).to_bytes(4), body])
    await writer.drain()


async def _receive(reader: asyncio.StreamReader, kind: Any, most: int) -> Any:
    size = int.from_bytes(await reader.readexactly(4))
    if size > most:
        raise ValueError("the frame is too long")
    return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)
