"""Reads a provider's JSONL, which may be far larger than memory allows, a line at a time."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from time import monotonic
from typing import Final

import aiohttp

from runbreaker.edge.http.aiohttp_internals import read_bytes
from runbreaker.edge.upstream.replies import check_size

_TURN_SECONDS: Final = 0.002


class Turns:
    """Lets calls go on during long work."""

    def __init__(self) -> None:
        self._until = monotonic() + _TURN_SECONDS

    async def give_way(self) -> None:
        if monotonic() > self._until:
            await asyncio.sleep(0)
            self._until = monotonic() + _TURN_SECONDS


async def lines_of(reply: aiohttp.ClientResponse) -> AsyncIterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    turns, number, rest = Turns(), 0, bytearray()
    while (chunk := await read_bytes(reply.content)) or rest:
        rest += chunk
        check_size(len(rest))
        if chunk and b"\n" not in chunk:
            continue
        lines = bytes(rest).split(b"\n")
        rest = bytearray(lines.pop() if chunk else b"")
        for line in lines:
            number += 1
            if text := line.removeprefix(BOM_UTF8).strip():
                yield number, text
            await turns.give_way()
