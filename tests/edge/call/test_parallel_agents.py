"""Watched holds let agents work side by side, and keep the bound. benchmarks/parallel.py times them."""

import asyncio

import pytest

from tests.support.agents.parallel_agents import cost_of, work
from tests.support.gateway import until

COST = cost_of("messages")
BUDGET = 2 * 8 * 4 * COST


@pytest.mark.parametrize(("holds", "at_once"), [(None, 8), ("limit", 2)])
async def test_eight_streaming_agents_work_at_once_by_default(gateway, holds, at_once):
    stalled = {"gate": gateway.tag, "break_after": 10, "break_by": "stall"}
    agents = asyncio.create_task(work(gateway, "r", BUDGET, 8, 1, holds=holds, **stalled))
    await until(lambda: len(gateway.seen) == at_once)
    await gateway.metric_reaches("calls_waiting", 8 - at_once)
    gateway.provider.release(gateway.tag)
    await agents
    assert [(receipt.cost, receipt.code) for receipt in await gateway.receipts(count=8)] == [(COST, "")] * 8


@pytest.mark.parametrize("stream", [True, False])
async def test_64_runaways_end_within_one_call_of_the_line(gateway, stream):
    budget = BUDGET // 4 - 1000
    await work(gateway, "r", budget, 64, 100, stream=stream)
    assert budget <= gateway.provider.billed(gateway.tag) < budget + COST
