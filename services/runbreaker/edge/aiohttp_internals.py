"""Everything that reaches into aiohttp's private parts. tests/edge/test_aiohttp_internals.py fails if they move."""

import asyncio

import aiohttp
from aiohttp import web


def has_queued_request(connection: web.RequestHandler) -> bool:
    """Whether another request stands behind the one under way. aiohttp queues a parse error as one too."""
    return bool(connection._messages)


def awaits_headers(connection: web.RequestHandler) -> bool:
    """Whether the parser is still short of the end of a request's headers."""
    return connection._waiter is not None and not connection._waiter.done()


def transports(server: web.Server) -> dict[web.RequestHandler, asyncio.Transport]:
    """Each open connection's transport, which the connection itself forgets as soon as it begins to close."""
    return server._connections


async def read_reply(reply: aiohttp.ClientResponse) -> bytes:
    """The next bytes of a reply, or none at its end."""
    content = reply.content
    if content.exception() is not None and content._buffer:
        # aiohttp would raise ahead of what arrived before the break, which was billed and is the caller's.
        return content._read_nowait(-1)
    try:
        return await content.readany()
    except RuntimeError as error:  # its word for a connection that closed while reading was paused
        raise aiohttp.ClientPayloadError from error


def report_garbling(reply: aiohttp.ClientResponse) -> None:
    """When a reply's chunks do not parse, aiohttp closes the connection but never wakes the body's reader."""
    protocol = reply.connection and reply.connection.protocol
    if protocol is not None and protocol.exception() and not reply.content.is_eof():
        reply.content.set_exception(aiohttp.ClientPayloadError())


class SentOnce(aiohttp.Payload):
    """A request's body that is not kept for a second sending, so that its memory is free while the reply is awaited."""

    _autoclose = True

    def __init__(self, body: bytes, content_type: str) -> None:
        super().__init__(body, content_type=content_type)
        self._size = len(body)

    def take(self) -> bytes:
        body: bytes = self._value
        self._value, self._consumed = b"", True
        return body

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a request's body is never shown")
