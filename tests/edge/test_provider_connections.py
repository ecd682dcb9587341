import asyncio
import json
import socket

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
