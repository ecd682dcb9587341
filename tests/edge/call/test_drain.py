"""A stopping edge takes nothing new, lets replies finish, and writes its settlements."""

import asyncio

from tests.support.gateway import C, read_until_broken, until
from tests.support.standins.provider import PATHS, call_c

STREAM = PATHS["chat"], call_c(stream=True)


async def test_calls_under_way_finish_and_are_settled(gateway):
    await gateway.start(drain_seconds=120)
    stream = await gateway.send(
        *STREAM,
        budget="0.04",
        headers={"x-runbreaker-run-holds": "limit"},
        break_after=100,
        break_by="stall",
        gate=gateway.tag,
    )
    plain = asyncio.ensure_future(gateway.call(gate=gateway.tag))
    await until(lambda: len(gateway.seen) == 2)
    waiting = asyncio.ensure_future(gateway.call())
    await gateway.metric_reaches("calls_waiting", 1)

    stopping = asyncio.ensure_future(gateway.stop())
    assert (await waiting).refusal == (503, "shutting_down")
    assert [(await gateway.get(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
    new = await gateway.call(run="other")
    assert (new.refusal, new.headers["connection"]) == ((503, "shutting_down"), "close")
    assert not stopping.done()

    gateway.provider.release(gateway.tag)
    await stopping
    assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    assert (await plain).status == 200
    run = await gateway.run()
    assert (run.spent, run.held, len(gateway.seen)) == (2 * C, 0, 2)


async def test_calls_that_outlast_the_drain_are_broken_off_and_estimated(gateway):
    await gateway.start(drain_seconds=0.2)
    stream = await gateway.send(*STREAM, break_after=100, break_by="stall", gate=gateway.tag)
    plain = asyncio.ensure_future(gateway.call(gate=gateway.tag))
    await until(lambda: len(gateway.seen) == 2)
    await gateway.stop()

    assert b"The reply is incomplete" in await read_until_broken(stream)
    assert (await plain).refusal == (503, "shutting_down")
    assert (await gateway.run()).held == 0
    receipts = await gateway.receipts(count=2)
    assert all(receipt.estimated for receipt in receipts)
    assert sum(receipt.cost for receipt in receipts) >= gateway.provider.billed(gateway.tag)


async def test_a_stop_waits_for_the_log_to_take_the_last_settlement(gateway):
    call = asyncio.ensure_future(gateway.call(gate=gateway.tag))
    await until(lambda: gateway.seen)
    gateway.log.cut = True
    gateway.provider.release(gateway.tag)
    await call
    stopping = asyncio.ensure_future(gateway.stop())
    assert not (await asyncio.wait([stopping], timeout=0.5))[0]
    gateway.log.cut = False
    await stopping
    assert (await gateway.run()).spent == C
