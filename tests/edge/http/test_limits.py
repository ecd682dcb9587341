"""Each stated limit gives a quick, clear refusal, and memory does not grow with a stream."""

import asyncio
import gc
import gzip
import json
import tracemalloc

import pytest

from runbreaker.edge.call.machine import Call
from runbreaker.edge.settings import MIB
from runbreaker.edge.upstream.posting import PostedReply
from runbreaker.metering.meters.meter import Meter
from tests.support.gateway import C, read_reply, read_request, read_until_broken, until
from tests.support.standins.provider import PATHS, call_c

CHAT = PATHS["chat"]


def body_of(size):
    padding = size - len(json.dumps(call_c(user="")))
    return json.dumps(call_c(user="x" * padding)).encode()


async def in_chunks(body):
    for start in range(0, len(body), 100_000):
        yield body[start : start + 100_000]


async def test_the_limit_on_a_body_is_exact_however_it_is_sent(gateway):
    await gateway.start(max_body_mib=1)
    for size, status in (MIB, 200), (MIB + 1, 413):
        body = body_of(size)
        for sent, headers in (body, {}), (in_chunks(body), {}), (gzip.compress(body), {"content-encoding": "gzip"}):
            assert (await gateway.call(CHAT, sent, headers=headers)).status == status
    assert len(gateway.seen) == 3
    assert await gateway.metric("buffered_bytes") == 0


async def test_a_body_declared_too_large_is_refused_before_it_is_sent(gateway):
    reader, writer = await gateway.connect()
    writer.write(gateway.head(64 * MIB + 1, headers={"expect": "100-continue"}))
    reply = await read_reply(reader)
    assert reply.refusal == (413, "body_too_large")
    assert "64 MiB" in reply.message


async def test_a_caller_that_expects_100_continue_gets_it(gateway):
    reader, writer = await gateway.connect()
    writer.write(gateway.head(5000, headers={"expect": "100-continue"}))
    assert (await read_reply(reader)).status == 100
    writer.write(body_of(5000))
    assert (await read_reply(reader)).status == 200


async def test_headers_that_are_too_long_too_many_or_not_http_are_refused(gateway):
    endless = b"POST / HTTP/1.1\r\n" + b"".join(b"x-%d: %s\r\n" % (n, b"v" * 8000) for n in range(9))
    for sent, refusal in [
        (gateway.head(0, headers={"x-long": gateway.secret * 500}), (431, "headers_too_large")),
        (gateway.head(0, CHAT + "?q=" + "x" * 17_000), (431, "headers_too_large")),
        (gateway.head(0, headers={f"x-{n}": "1" for n in range(130)}), (431, "headers_too_large")),
        (endless, (431, "headers_too_large")),
        (gateway.head("-1"), (400, "malformed_request")),
        (b"\x16\x03\x01 not http\r\n\r\n", (400, "malformed_request")),
    ]:
        reader, writer = await gateway.connect()
        writer.write(sent)
        assert (await read_reply(reader)).refusal == refusal
        assert await reader.read() == b""


async def test_a_body_with_broken_chunks_is_refused(gateway):
    reader, writer = await gateway.connect()
    writer.write(gateway.head(0).replace(b"content-length: 0", b"transfer-encoding: chunked") + b"1\r\n{\r\n")
    await gateway.metric_reaches("buffered_bytes", 1)
    writer.write(b"not a chunk\r\n")
    assert (await read_reply(reader)).refusal == (400, "malformed_request")


async def test_the_most_tags_that_a_call_may_carry_fit_in_a_header(gateway):
    tags = {f"{n:064}": "語" * 256 for n in range(16)}
    await gateway.call(headers={"x-runbreaker-tags": ",".join(f"{name}={value}" for name, value in tags.items())})
    assert (await gateway.receipt()).tags == tags


async def test_slow_senders_are_cut_off_and_an_idle_or_waiting_caller_is_not(gateway):
    await gateway.start(sender_timeout=1)
    whole = gateway.head(5000) + body_of(5000)
    silent, slow_head, slow_body, idle, patient = [await gateway.connect() for _ in range(5)]
    idle[1].write(whole)
    patient[1].write(gateway.head(5000, gate=gateway.tag) + body_of(5000))
    slow_head[1].write(whole[:40])
    slow_body[1].write(whole[:-4000])

    async def drip():
        while True:
            await asyncio.sleep(0.1)
            slow_body[1].write(b"x")

    dripping = asyncio.ensure_future(drip())
    assert (await read_reply(idle[0])).status == 200
    assert (await read_reply(slow_body[0])).refusal == (408, "request_timeout")
    dripping.cancel()
    assert (await read_reply(slow_head[0])).refusal == (408, "request_timeout")
    assert await silent[0].read() == b""

    gateway.provider.release(gateway.tag)
    idle[1].write(whole)
    assert (await read_reply(patient[0])).status == (await read_reply(idle[0])).status == 200


async def test_requests_and_connections_beyond_the_limit_are_refused_at_once(gateway):
    await gateway.start(max_calls=2)
    under_way = [asyncio.ensure_future(gateway.call(gate=gateway.tag)) for _ in range(2)]
    await until(lambda: len(gateway.seen) == 2)
    refused = await gateway.call()
    assert (refused.refusal, refused.headers["retry-after"]) == ((503, "overloaded"), "1")
    assert (await gateway.get("/readyz")).status == 200
    silent = [await gateway.connect() for _ in range(130)]
    for path, status in (CHAT, 503), ("/healthz", 200):
        reader, writer = await gateway.connect()
        writer.write(f"GET {path} HTTP/1.1\r\nhost: edge\r\n\r\n".encode())
        assert ((await read_reply(reader)).status, await reader.read()) == (status, b"")
    assert "104 connections" in (await read_reply(silent[110][0])).message
    gateway.provider.release(gateway.tag)
    assert [reply.status for reply in await asyncio.gather(*under_way)] == [200, 200]


async def test_idle_connections_give_way_to_new_ones(gateway):
    await gateway.start(max_calls=1)
    kept, body = [], json.dumps(call_c()).encode()
    for number in range(120):
        kept.append(await gateway.connect())
        probe = b"GET /healthz HTTP/1.1\r\nhost: edge\r\n\r\n"
        kept[-1][1].write(probe if number < 115 else gateway.head(len(body)) + body)
        assert (await read_reply(kept[-1][0])).status == 200
    assert [reader.at_eof() for reader, _ in kept[:10] + kept[-10:]] == [True] * 10 + [False] * 10


async def test_bodies_share_a_limit_on_memory_and_give_it_back_once_sent(gateway):
    await gateway.start(max_buffered_mib=3)
    body = body_of(2 * MIB)
    reader, writer = await gateway.connect()
    writer.write(gateway.head(len(body), gate=gateway.tag) + body[:100])
    await gateway.metric_reaches("buffered_bytes", len(body))
    assert (await gateway.call(CHAT, body)).refusal == (503, "overloaded")
    assert (await gateway.call()).status == 200

    writer.write(body[100:])
    await gateway.metric_reaches("buffered_bytes", 0)
    assert (await gateway.call(CHAT, body_of(4 * MIB))).status == 200  # alone, any allowed body has room
    gateway.provider.release(gateway.tag)
    assert (await read_reply(reader)).status == 200


async def test_large_replies_take_turns_when_memory_is_short_and_none_is_refused(gateway):
    await gateway.start(max_buffered_mib=4)
    calls = [asyncio.ensure_future(gateway.call(pad=6 * MIB, gate=gateway.tag)) for _ in range(8)]
    await until(lambda: len(gateway.seen) == 8)
    gateway.provider.release(gateway.tag)
    most = 0
    while not all(call.done() for call in calls):
        most = max(most, await gateway.metric("buffered_bytes"))
    assert {(call.result().status, len(call.result().body) > 6 * MIB) for call in calls} == {(200, True)}
    assert most < 22 * MIB


async def test_a_plain_reply_beyond_the_limit_is_refused_and_estimated(gateway, monkeypatch):
    monkeypatch.setattr("runbreaker.edge.upstream.replies.MAX_REPLY_BYTES", MIB)
    assert "over 1 MiB" in (await gateway.call(pad=2 * MIB)).message
    assert (await gateway.receipt()).cost >= C


@pytest.fixture
async def firehose(wire):
    """A provider that streams as fast as it is read, and counts what it has sent."""

    class Firehose:
        sent = 0
        closed = False

    async def stream(head, reader, writer):
        await read_request(head, reader)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        events = b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % (b"x" * 1000) * 64
        try:
            while Firehose.sent < 200 * MIB:
                writer.write(events)
                await writer.drain()
                await asyncio.sleep(0)
                Firehose.sent += len(events)
        finally:
            Firehose.closed = True

    Firehose.url = await wire(stream)
    return Firehose


async def test_a_caller_that_reads_nothing_holds_the_provider_back_and_is_then_cut_off(gateway, firehose):
    await gateway.start(openai_base_url=firehose.url, reader_timeout=1)
    async with gateway.send(CHAT, call_c(stream=True)) as reply:
        await until(lambda: firehose.closed)
        assert firehose.sent < 60 * MIB  # the sockets' own buffers
        await read_until_broken(reply)
    assert (await gateway.receipt()).code == "caller_hung_up"


def calls_in_memory():
    return sum(issubclass(type(each), Call | PostedReply | Meter) for each in gc.get_objects())


async def test_a_stalled_readers_memory_is_freed_at_its_hang_up_without_the_collector(gateway, firehose):
    await gateway.start(openai_base_url=firehose.url)
    gc.collect()
    before = calls_in_memory()
    gc.disable()
    try:
        for number in range(10):
            _, writer = await gateway.connect()
            body = json.dumps(call_c(stream=True)).encode()
            writer.write(gateway.head(len(body), run=f"r{number}") + body)
        await until(lambda: gateway.metric("buffered_bytes"))
        await asyncio.sleep(0.3)
        for writer in gateway._writers:
            writer.transport.abort()
        await gateway.metric_reaches("requests_in_flight", 0)
        assert calls_in_memory() <= before
    finally:
        gc.enable()


async def test_large_events_that_are_unfinished_count_against_the_limit_on_memory(gateway, wire):
    ending = asyncio.Event()

    async def large_event(head, reader, writer):
        await read_request(head, reader)
        writer.write(b'HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {"pad":"' + b"x" * 3 * MIB)
        await ending.wait()
        writer.write(b'","choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')

    async def counted():
        return await gateway.metric("buffered_bytes") > 6 * MIB

    await gateway.start(openai_base_url=await wire(large_event), max_buffered_mib=8)
    calls = asyncio.gather(*(gateway.call(CHAT, call_c(stream=True)) for _ in range(6)))
    await until(counted)
    await asyncio.sleep(0.3)
    assert await gateway.metric("buffered_bytes") < 14 * MIB  # of the 18 that have been sent
    ending.set()
    assert {(len(reply.body) > 3 * MIB, reply.body[-8:]) for reply in await calls} == {(True, b"[DONE]\n\n")}
    assert await gateway.metric("buffered_bytes") == 0


async def test_memory_is_flat_however_long_the_stream(gateway, firehose):
    await gateway.start(openai_base_url=firehose.url)
    tracemalloc.start()
    try:
        async with gateway.send(CHAT, call_c(stream=True)) as reply:
            while reply.content.total_bytes < 100 * MIB:
                await reply.content.readany()
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


async def test_an_open_stream_does_not_keep_its_request(gateway, wire):
    async def begin(head, reader, writer):
        await read_request(head, reader)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {}\n\n")
        await reader.read()

    await gateway.start(openai_base_url=await wire(begin))
    body = json.dumps(call_c(stream=True, user="x" * 400_000)).encode()
    tracemalloc.start()
    try:
        streams = [await gateway.send(CHAT, body, run=f"r{number}") for number in range(50)]
        # This counts the test's own two ends of each stream as well.
        assert tracemalloc.get_traced_memory()[0] < len(streams) * 100_000
    finally:
        tracemalloc.stop()
