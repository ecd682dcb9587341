"""A real process under a cap on its memory, sent far more than the cap at once, refuses cleanly and goes on."""

import asyncio
import gzip
import json
import resource
from collections import Counter

import aiohttp
import psutil
import pytest

from runbreaker.edge.settings import MIB
from tests.support.embedded import Embedded
from tests.support.standins.provider import PATHS, StandIn, call_c

HEADROOM = 400 * MIB


async def in_pieces(body):
    for start in range(0, len(body), MIB):
        yield body[start : start + MIB]


@pytest.fixture
def capped(tmp_path):
    provider = StandIn().start()  # its own, since it keeps every body
    try:
        with Embedded(tmp_path, provider.environment() | {"RUNBREAKER_MAX_BUFFERED_MIB": 128}) as deployment:
            org = deployment.new_org()
            cap = psutil.Process(deployment.process.pid).memory_info().data + HEADROOM
            resource.prlimit(deployment.process.pid, resource.RLIMIT_DATA, (cap, cap))
            yield org
    finally:
        provider.stop()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can cap another process's memory")
@pytest.mark.slow
async def test_floods_of_large_bodies_are_refused_or_served_within_the_cap(capped):
    large = json.dumps(call_c(user="x" * 30 * MIB)).encode()
    tiny_objects = b'{"model": "m", "messages": [' + b"{}," * 10 * MIB + b"{}]"
    bomb = gzip.compress(bytes(8 * MIB)) * 128  # 1 GiB once decompressed
    headers = {"authorization": f"Bearer {capped.key}"}

    async with aiohttp.ClientSession(capped.edges[0], headers=headers) as http:

        async def send(body, **more):
            more["content-length"] = str(len(body))
            async with http.post(PATHS["chat"], data=in_pieces(body), headers=more) as reply:
                await reply.read()
                return reply.headers.get("x-runbreaker-refusal", reply.status)

        outcomes = Counter(await asyncio.gather(*(send(large) for _ in range(24))))
        assert set(outcomes) == {200, "overloaded"}
        outcomes = Counter(await asyncio.gather(*(send(bomb, **{"content-encoding": "gzip"}) for _ in range(24))))
        assert set(outcomes) <= {"body_too_large", "overloaded"}
        assert await send(tiny_objects) == "invalid_body"  # it lacks its last brace
        assert await send(json.dumps(call_c()).encode(), **{"x-recovea-run-id": "after"}) == 200
    assert "MemoryError" not in capped.deployment.process.output
