"""Calls between the processes of one machine, over a Unix socket.

A call is one request and a stream of replies, in msgpack frames that follow their length. A connection carries one
call at a time, and a caller that hangs up cancels it.
"""

import asyncio
import os
import socket
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, Generic, Self, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack

Request = TypeVar("Request")

MAX_FRAME: Final = 2**31
_MAX_SOCKET_PATH: Final = 100
_HUNG_UP: Final = "it has stopped, or it runs an earlier release and must be stopped first"


class CallError(Exception):
    """Raised by a handler, and then at its caller with the same message."""


class NoAnswerError(Exception):
    """The server cannot be reached, or hung up. The message is the cause."""


class _Frame(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Each frame of an answer but the last has a reply. Any other field means a server of another release."""

    reply: Raw = Raw()
    error: str = ""


class Server(Generic[Request]):
    """A connection that sends anything but one of `requests`, in at most `most` bytes, is closed."""

    def __init__(
        self, requests: Any, handle: Callable[[Request], AsyncGenerator[object, None]], most: int = MAX_FRAME
    ) -> None:
        self._requests = requests
        self._handle = handle
        self._most = most
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, path: Path) -> None:
        """Replaces whatever is at `path`. Only this user can connect."""
        self._path = path
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as bound, _address(path) as address:
            bound.bind(address)
            path.chmod(0o600)  # before it listens
            self._server = await asyncio.start_unix_server(self._accept, sock=bound.dup())

    async def stop(self) -> None:
        self._server.close()
        self._path.unlink(missing_ok=True)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answering: asyncio.Task[None] | None = None
        try:
            with suppress(OSError, EOFError, DecodeError):
                while True:
                    request = await _receive(reader, self._requests, self._most)
                    if answering is not None:
                        await answering
                    answering = asyncio.create_task(self._answer(request, writer))
        finally:
            writer.close()
            if answering is not None:
                answering.cancel()
                await asyncio.wait([answering])

    async def _answer(self, request: Request, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                async with aclosing(self._handle(request)) as replies:
                    async for reply in replies:
                        await _send(writer, _Frame(Raw(msgpack.encode(reply))))
            except CallError as error:
                await _send(writer, _Frame(error=str(error)))
            else:
                await _send(writer, _Frame())
        except ConnectionError:
            writer.close()
        except Exception:
            writer.close()  # or its caller would wait for ever
            raise


class Client:
    """Raises NoAnswerError or CallError. A call that is left before its end closes the connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._turn = asyncio.Lock()

    @classmethod
    async def connect(cls, path: Path) -> Self:
        with _as_no_answer(), _address(path) as address:
            return cls(*await asyncio.open_unix_connection(address))

    async def stream(self, request: Struct, replies: Any) -> AsyncGenerator[Any, None]:
        async with self._turn:
            try:
                with _as_no_answer():
                    await _send(self._writer, request)
                    while (frame := await _receive(self._reader, _Frame, MAX_FRAME)).reply:
                        yield msgpack.decode(frame.reply, type=replies)
            except BaseException:
                self.close()
                raise
        if frame.error:
            raise CallError(frame.error)

    async def call(self, request: Struct) -> bytes:
        """For a request whose replies, if any, are the pieces of some bytes."""
        return b"".join([piece async for piece in self.stream(request, bytes)])

    def close(self) -> None:
        self._writer.close()


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, _address(path) as address:
        return probe.connect_ex(address) == 0


@contextmanager
def _as_no_answer() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, DecodeError) as error:
        raise NoAnswerError(getattr(error, "strerror", None) or _HUNG_UP) from None


@contextmanager
def _address(path: Path) -> Iterator[str]:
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
    if writer.is_closing():
        raise ConnectionResetError
    body = msgpack.encode(message)
    writer.writelines([len(body).to_bytes(4), body])
    await writer.drain()


async def _receive(reader: asyncio.StreamReader, kind: Any, most: int) -> Any:
    size = int.from_bytes(await reader.readexactly(4))
    if size > most:
        raise DecodeError("the frame is too long")
    return msgpack.decode(await reader.readexactly(size), type=kind)
