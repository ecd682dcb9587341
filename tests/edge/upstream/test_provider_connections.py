import asyncio
import json
import socket

import pytest

from runbreaker.edge.upstream.upstreams import SLICE_BYTES
from tests.support.gateway import read_request, until

BODY = json.dumps({"model": "m", "choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}).encode()
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(BODY), BODY)


async def test_a_connection_is_let_go_before_a_server_would_drop_it(gateway, wire):
    async def answer(head, reader, writer):
        await read_request(head, reader)
        writer.write(REPLY)
        await reader.read(1)  # and then it closes, as if its closing had crossed the next request on the wire

    await gateway.start(openai_base_url=await wire(answer))
    assert (await gateway.call()).status == 200
    await asyncio.sleep(2)
    assert (await gateway.call()).status == 200


async def test_a_call_that_may_have_been_billed_is_not_sent_again(gateway, wire):
    bodies = []

    async def answer(head, reader, writer):
        bodies.append(await read_request(head, reader))
        if len(bodies) == 1:
            writer.write(REPLY)
            bodies.append(await read_request(await reader.readuntil(b"\r\n\r\n"), reader))

    await gateway.start(openai_base_url=await wire(answer))
    assert (await gateway.call()).status == 200
    assert (await gateway.call()).refusal == (502, "upstream_unreachable")
    assert len(bodies) == 2


async def test_a_silent_connection_is_probed_within_a_nats_memory(gateway):
    async with gateway.send(body={"model": "m", "stream": True}, break_after=10, break_by="stall", gate=gateway.tag):
        (exchange,) = await until(lambda: gateway.edge._traffic.exchanges)
        upstream = exchange.reply.connection.transport.get_extra_info("socket")
        assert upstream.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        assert upstream.getsockopt(socket.IPPROTO_TCP, idle) == 60


@pytest.mark.parametrize("size", [100, 400_000])
async def test_a_posted_call_has_the_head_that_a_sliced_one_has(gateway, wire, size):
    heads = []

    async def answer(head, reader, writer):
        await read_request(head, reader)
        heads.append(sorted(line for line in head.lower().splitlines() if not line.startswith(b"content-length")))
        writer.write(b"HTTP/1.1 103 Early Hints\r\n\r\n" + REPLY.replace(b"OK\r\n", b"OK\r\nconnection: close\r\n"))

    await gateway.start(openai_base_url=await wire(answer))
    for length in size, SLICE_BYTES:
        body = {"model": "m", "max_tokens": 10, "messages": [{"role": "user", "content": "x" * length}]}
        assert (await gateway.call(body=body)).status == 200
    assert heads[0] == heads[1]


async def test_a_refusal_that_comes_before_the_body_is_read_reaches_the_caller(gateway, wire):
    answered = asyncio.Event()

    async def answer(head, reader, writer):
        writer.transport.pause_reading()
        writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\n{}")
        await answered.wait()

    await gateway.start(openai_base_url=await wire(answer))
    body = {"model": "m", "max_tokens": 10, "messages": [{"role": "user", "content": "x" * (SLICE_BYTES - 1000)}]}
    assert (await gateway.call(body=body)).status == 413
    answered.set()
    await until(lambda: not gateway.edge._traffic.buffered)
