"""Carries a provider's reply to the caller: as sent, at the caller's pace, and never dressed up as finished."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable
from typing import Final

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from runbreaker.edge.auth.caller import HOP_HEADERS, OWN_PREFIXES
from runbreaker.edge.http.aiohttp_internals import read_reply
from runbreaker.edge.http.connection import break_off
from runbreaker.edge.http.traffic import Exchange, Interruption
from runbreaker.edge.settings import MIB
from runbreaker.edge.upstream.posting import Reply, UnreadableReplyError
from runbreaker.edge.upstream.signing import NotSignedError
from runbreaker.edge.upstream.upstreams import SLICE_BYTES
from runbreaker.metering.meters.meter import Meter

MAX_REPLY_BYTES: Final = 256 * MIB

# An SDK would follow Location past the edge, with the caller's key.
_WITHHELD: Final = HOP_HEADERS | {"alt-svc", "location", "set-cookie", "strict-transport-security"}
_CLOSE_SECONDS: Final = 5.0


class ReplyTooLargeError(Exception):
    pass


def reply_headers(reply: Reply, own: dict[str, str]) -> CIMultiDict[str]:
    headers = CIMultiDict(own)
    for name, value in reply.headers.items():
        lower = name.lower()
        if lower not in _WITHHELD and not lower.startswith(OWN_PREFIXES):
            headers.add(name, value)
    return headers


def fault_of(exchange: Exchange, error: BaseException) -> str | None:
    """What the provider did, completing a sentence that names it. None if the fault is not the provider's.

    aiohttp's own messages are not passed on, since they name the operator's addresses.
    """
    settings = exchange.traffic.settings
    match error:
        case asyncio.CancelledError() if exchange.interruption is Interruption.OVERDUE:
            return f"was silent for {settings.provider_timeout:g} seconds"
        case aiohttp.ConnectionTimeoutError():
            return f"took no connection within {settings.connect_timeout:g} seconds"
        case aiohttp.ClientConnectorDNSError():
            return "has a host name that could not be resolved"
        case aiohttp.ClientSSLError() | ssl.SSLError():
            return "could not be reached over TLS: its certificate or handshake was not accepted"
        case aiohttp.ClientConnectorError():
            return f"could not be reached ({os.strerror(error.errno) if error.errno else 'no connection'})"
        case aiohttp.ClientHttpProxyError():
            return f"could not be reached: the proxy answered {error.status}"
        case aiohttp.ClientResponseError() | UnreadableReplyError():
            return "sent a reply that could not be read as HTTP"
        case aiohttp.ClientError():
            return "dropped the connection before its reply was whole"
        case NotSignedError():
            return "was not called, since the edge could get no credentials from its cloud (the edge's log says why)"
        case ReplyTooLargeError():
            return f"sent a reply of over {MAX_REPLY_BYTES // MIB} MiB, which must be streamed or asked for in parts"
    return None


async def read_whole(exchange: Exchange, reply: Reply, first: bytes = b"") -> bytes:
    """`first` is what has been read of it already."""
    parts: list[bytes] = []
    size = 0
    while part := first or await read_reply(reply):
        first = b""
        size += len(part)
        if size > MAX_REPLY_BYTES:
            raise ReplyTooLargeError
        parts.append(part)
        exchange.count(len(part))
        if size > MIB:
            await exchange.wait_for_room()
        exchange.allow(exchange.traffic.settings.provider_timeout)
    return b"".join(parts)


async def send_whole(exchange: Exchange, status: int, headers: CIMultiDict[str], body: bytes) -> web.StreamResponse:
    if len(body) <= SLICE_BYTES:
        return web.Response(status=status, headers=headers, body=body)
    # Written here, so that a slow reader stays within the limits on memory and time.
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = len(body)
    await response.prepare(exchange.request)
    for start in range(0, len(body), SLICE_BYTES):
        exchange.allow(exchange.traffic.settings.reader_timeout)
        await response.write(memoryview(body)[start : start + SLICE_BYTES])
    return response


async def send_stream(
    exchange: Exchange,
    reply: Reply,
    headers: CIMultiDict[str],
    meter: Meter,
    settle: Callable[[], Awaitable[None]],
    first: bytes = b"",
    report: Callable[[Meter], None] | None = None,
) -> web.StreamResponse:
    """`settle` is awaited once, before the last event goes out, unless the caller leaves first.

    `first` is what has been read of the reply already. `report` is called when the meter outgrows its forecast.
    """
    settings = exchange.traffic.settings
    exchange.outlives_caller = False
    response = web.StreamResponse(status=reply.status, headers=headers)
    await response.prepare(exchange.request)
    fault, settled = None, False
    while True:
        exchange.allow(_CLOSE_SECONDS if settled else settings.provider_timeout)
        try:
            chunk, first = first or await read_reply(reply), b""
        except (asyncio.CancelledError, aiohttp.ClientError) as error:
            stopping = exchange.interruption is Interruption.STOPPING
            fault = "was cut off by a stopping edge" if stopping else fault_of(exchange, error)
            if fault is None:
                raise
            meter.cut_off = True
            break
        if not chunk:
            break
        chunk = meter.feed(chunk)
        if meter.done and not settled:
            # SDKs hang up at the last event. Reading on to the end keeps the provider's connection for the next call.
            exchange.outlives_caller = settled = True
            await settle()
        elif report is not None and not settled and meter.outgrown:
            report(meter)
        if chunk:
            exchange.allow(settings.reader_timeout)
            exchange.count(len(chunk))
            await response.write(chunk)
            exchange.count(-len(chunk))
            del chunk  # an idle stream holds none

    tail = meter.end()
    if not settled:
        await settle()
    exchange.allow(settings.reader_timeout)
    if meter.finished:
        await response.write_eof(tail)
        return response
    warning = meter.error_frame(f"The reply is incomplete: the provider {fault or 'ended its stream early'}.")
    if fault is None and not warning:
        await response.write_eof(tail)  # the provider's own error event says so
    else:
        await response.write(tail + warning)
        break_off(exchange.request, flush=True)
    return response
