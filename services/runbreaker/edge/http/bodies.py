"""Reads a request's body within the limits on its size, its pace and the memory that all bodies share."""

import asyncio
from codecs import BOM_UTF8
from math import inf
from typing import Final

from aiohttp import HttpVersion11, web
from aiohttp.compression_utils import ZLibDecompressor, ZSTDDecompressor

from runbreaker.edge import refusals
from runbreaker.edge.http.traffic import Exchange, Interruption
from runbreaker.edge.refusals import RefusedError, quoted
from runbreaker.edge.settings import MIB

PACE_BYTES: Final = 256 * 1024
_ENCODINGS: Final = ("gzip", "deflate", "zstd")


async def read_body(exchange: Exchange, limit: int, *, checked: bool = True) -> bytes:
    """The body, decompressed and without a byte order mark. Its size is counted against the exchange.

    Without `checked`, the caller calls the exchange's `check_body`, and says whether the body may name stored things.
    """
    request = exchange.request
    declared = request.content_length or 0
    if declared > limit:
        raise _too_large(limit)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _ENCODINGS:
        raise refusals.INVALID_BODY(problem=f"Content-Encoding must be gzip, deflate or zstd, not {quoted(encoding)}.")
    exchange.reserve(declared)
    if declared and request.content.is_eof():
        body = request.content.read_nowait()
    else:
        body = await _receive(exchange, limit, declared)
    if encoding != "identity":
        body = await _decompress(exchange, body, encoding, limit)
    body = body.removeprefix(BOM_UTF8)
    if checked and exchange.check_body is not None:
        await exchange.check_body(body, True)
    return body


async def _receive(exchange: Exchange, limit: int, declared: int) -> bytes:
    request = exchange.request
    expects = request.version == HttpVersion11 and request.headers.get("expect", "").lower() == "100-continue"
    if expects and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    seconds = exchange.traffic.settings.sender_timeout
    exchange.allow(seconds)
    parts: list[bytes] = []
    size = paced = 0
    try:
        while part := await request.content.readany():
            size += len(part)
            if size > limit:
                raise _too_large(limit)
            if not declared:
                exchange.reserve(len(part))
            parts.append(part)
            if size - paced >= PACE_BYTES:
                paced = size
                exchange.allow(seconds)
    except web.RequestPayloadError:
        raise refusals.MALFORMED_REQUEST() from None
    except asyncio.CancelledError:
        if exchange.interruption is Interruption.OVERDUE:
            raise refusals.REQUEST_TIMEOUT(seconds=seconds) from None
        raise
    exchange.deadline = inf
    return b"".join(parts)


async def _decompress(exchange: Exchange, packed: bytes, encoding: str, limit: int) -> bytes:
    decompressor = ZSTDDecompressor() if encoding == "zstd" else ZLibDecompressor(encoding)
    parts: list[bytes] = []
    size = 0
    for start in range(0, len(packed), PACE_BYTES):
        data = packed[start : start + PACE_BYTES]
        while data or decompressor.data_available:
            try:
                part = decompressor.decompress_sync(data, MIB)
            except Exception:  # each codec has errors of its own
                raise refusals.INVALID_BODY(problem=f"The body is not valid {encoding} data.") from None
            data = b""
            size += len(part)
            if size > limit:
                raise _too_large(limit)
            exchange.reserve(len(part))
            parts.append(part)
            await asyncio.sleep(0)  # other calls go on meanwhile
    exchange.count(-len(packed))
    return b"".join(parts)


def _too_large(limit: int) -> RefusedError:
    return refusals.BODY_TOO_LARGE(limit=f"{limit // MIB} MiB" if limit >= MIB else f"{limit // 1024} KiB")
