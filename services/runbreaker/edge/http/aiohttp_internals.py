"""All that reaches into aiohttp's private parts. tests/edge/http/test_aiohttp_internals.py fails if they move."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Final

import aiohttp
from aiohttp import http_writer, web
from aiohttp.abc import AbstractStreamWriter

if TYPE_CHECKING:
    from runbreaker.edge.upstream.posting import Reply

serialize_head: Final = http_writer._serialize_headers  # it refuses control characters


def has_queued_request(connection: web.RequestHandler) -> bool:
    """Whether another request stands behind the one under way. aiohttp queues a parse error as one too."""
    return bool(connection._messages)


def awaits_headers(connection: web.RequestHandler) -> bool:
    """Whether the parser is still short of the end of a request's headers."""
    return connection._waiter is not None and not connection._waiter.done()


def transports(server: web.Server) -> dict[web.RequestHandler, asyncio.Transport]:
    """Each open connection's transport, which the connection itself forgets as soon as it begins to close."""
    return server._connections


async def read_reply(reply: "Reply") -> bytes:
    """The next bytes of a reply, or none at its end."""
    content = reply.content
    if content is aiohttp.EMPTY_PAYLOAD:
        return b""
    pieces = content._buffer
    # aiohttp would raise ahead of what arrived before a break, which was billed and is the caller's.
    while not pieces:
        if (broken := content.exception()) is not None:
            raise broken
        if content.is_eof():
            return b""
        try:
            await content._wait("readany")
        except RuntimeError as error:  # its word for a connection that closed while reading was paused
            raise aiohttp.ClientPayloadError from error
    if len(pieces) > 1:  # it would run its flow control and its parser again for each of a stream's events
        joined = b"".join(pieces)
        pieces.clear()
        pieces.append(joined)
    return content._read_nowait(-1)


def report_garbling(reply: "Reply") -> None:
    """When a reply's chunks do not parse, aiohttp closes the connection but never wakes the body's reader."""
    protocol = reply.connection and reply.connection.protocol
    if protocol is not None and protocol.exception() and not reply.content.is_eof():
        reply.content.set_exception(aiohttp.ClientPayloadError())


class SentOnce(aiohttp.Payload):
    """A request's body that is not kept for a second sending, so that its memory is free while the reply is awaited."""

    _autoclose = True

    def __init__(self, write: Callable[[AbstractStreamWriter], Awaitable[None]], size: int, content_type: str) -> None:
        super().__init__(write, content_type=content_type)
        self._size = size

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._consumed = True
        await self._value(writer)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a request's body is never shown")
