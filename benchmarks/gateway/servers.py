"""The floors and the provider, each run as a process: python -m benchmarks.gateway.servers NAME PORT [ARGUMENT]."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import uvloop
from aiohttp import web
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

MODEL = "gpt-4o"
COST = 12_500_000  # of every reply, in nano-dollars: $2.50 and $10 a million tokens
EVENTS = 2000
BRIEF_EVENTS = 50
PACED_EVENTS, PACE_SECONDS = 200, 0.01
_HEAD = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_USAGE = {"prompt_tokens": 1000, "completion_tokens": 1000, "total_tokens": 2000}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
_REPLY = json.dumps(_HEAD | {"object": "chat.completion", "choices": [_CHOICE], "usage": _USAGE}).encode()
_SSE = {"Content-Type": "text/event-stream"}


def _event(**fields: object) -> bytes:
    chunk = _HEAD | {"object": "chat.completion.chunk", "usage": None} | fields
    return b"data: %s\n\n" % json.dumps(chunk, separators=(",", ":")).encode()


async def provider() -> Handler:
    """Answers at once, unless the request's end says `slow` (1 s) or `held` (a stream, until GET /release).

    A stream has EVENTS, or BRIEF_EVENTS if the request's end says `brief`. With `paced`, they come one at a time.
    """
    word = _event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])
    end = _event(choices=[], usage=_USAGE) + b"data: [DONE]\n\n"
    released, calls = asyncio.Event(), 0

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        nonlocal calls
        if request.method == "GET":
            if request.path == "/release":
                released.set()
                released.clear()
            return web.Response(text=str(calls))
        body = await request.content.read()
        calls += 1
        ends = body[:200] + body[-200:]
        if b'"stream":' not in ends or b'"stream":false' in ends:
            if b"slow" in ends:
                await asyncio.sleep(1)
            return web.Response(body=_REPLY, content_type="application/json")
        response = web.StreamResponse(headers=_SSE)
        await response.prepare(request)
        paced, lengths = b"paced" in ends, {b"held": 1, b"brief": BRIEF_EVENTS, b"paced": PACED_EVENTS}
        for _ in range(next((length for sign, length in lengths.items() if sign in ends), EVENTS)):
            await response.write(word)
            if paced:
                await asyncio.sleep(PACE_SECONDS)
        if b"held" in ends:
            await released.wait()
        await response.write_eof(end)
        return response

    return handle


async def forwarder(upstream: str) -> Handler:
    """The least that an aiohttp gateway can do."""
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "GET":
            return web.Response()
        body, headers = await request.content.read(), {"Content-Type": "application/json"}
        async with session.post(upstream + request.path, data=body, headers=headers) as reply:
            if reply.content_length is not None:
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            response = web.StreamResponse(headers=_SSE)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    return handle


async def kafka_pair(servers: str, topic: str) -> tuple[AIOKafkaProducer, AIOKafkaConsumer]:
    """A producer, and a consumer at the end of `topic`."""
    producer = AIOKafkaProducer(bootstrap_servers=servers, acks="all")
    consumer = AIOKafkaConsumer(bootstrap_servers=servers, fetch_max_wait_ms=50)
    await asyncio.gather(producer.start(), consumer.start())
    consumer.assign([TopicPartition(topic, 0)])
    await consumer.position(TopicPartition(topic, 0))
    return producer, consumer


async def echo(servers: str) -> Handler:
    """Copies the topic `ping` to `pong`: the two hops that any decision over Kafka takes."""
    producer, consumer = await kafka_pair(servers, "ping")

    async def copy() -> None:
        async for record in consumer:
            await producer.send("pong", record.value, partition=0)

    copying = asyncio.create_task(copy())

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        return web.Response(status=500 if copying.done() else 200)

    return handle


async def _serve(name: str, port: str, *arguments: str) -> None:
    handler = await {"provider": provider, "forwarder": forwarder, "echo": echo}[name](*arguments)
    server = web.Server(handler, access_log=None)
    await asyncio.get_running_loop().create_server(server, "127.0.0.1", int(port), backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        uvloop.run(_serve(*sys.argv[1:]))
