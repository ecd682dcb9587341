"""Learned holds let agents work side by side, and keep the bound. benchmarks/parallel.py times them."""

import asyncio

import pytest

from tests.support.agents.parallel_agents import COST, work
from tests.support.gateway import until

BUDGET = 2 * 8 * 4 * COST


@pytest.mark.parametrize(("holds", "at_once"), [("learned", 8), ("limit", 2)])
async def test_eight_agents_work_at_once_only_with_learned_holds(gateway, holds, at_once):
    await work(gateway, "r", BUDGET, 1, 1, holds=holds)
    agents = asyncio.create_task(work(gateway, "r", BUDGET, 8, 1, holds=holds, gate=gateway.tag))
    await until(lambda: len(gateway.seen) == 1 + at_once)
    await gateway.metric_reaches("calls_waiting", 8 - at_once)
    gateway.provider.release(gateway.tag)
    await agents
    waits = [receipt.detail.get("waited_for") for receipt in await gateway.receipts(count=9)]
    assert waits.count("run") == 8 - at_once


async def test_64_runaways_end_within_one_call_of_the_line(gateway):
    await work(gateway, "r", BUDGET - 1000, 64, 100, delay=0.02)
    assert BUDGET - 1000 <= gateway.provider.billed(gateway.tag) < BUDGET - 1000 + COST
