"""Calls that wait for budget share the edge's memory with everyone else."""

import asyncio

import pytest

from runbreaker.edge.http.fairness import MemoryUse
from tests.support.gateway import until
from tests.support.standins.provider import call_c

LARGE = call_c(user="x" * 400_000)


@pytest.mark.parametrize("who", ["another key", "another run"])
async def test_one_runs_waiting_calls_give_way_to_others_but_not_to_its_own(gateway, who):
    await gateway.start(max_buffered_mib=2)
    other = {"authorization": f"Bearer {await gateway.new_key('other')}"} if who == "another key" else None
    calls = [asyncio.create_task(gateway.call(budget="0.001", gate=gateway.tag))]
    await until(lambda: gateway.seen)
    for waiting in range(1, 6):
        calls.append(asyncio.create_task(gateway.call(body=LARGE)))
        await gateway.metric_reaches("calls_waiting", waiting)

    assert (await gateway.call(body=LARGE)).refusal == (503, "overloaded")
    assert (await gateway.call(body=LARGE, run="healthy", headers=other)).status == 200
    assert (await calls.pop()).refusal == (503, "overloaded")
    gateway.provider.release(gateway.tag)
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] + [402] * 4
    assert (await gateway.metric("buffered_bytes"), (await gateway.run()).held) == (0, 0)


def test_organizations_are_evened_out_first_and_then_their_keys():
    shares = MemoryUse()
    for key, number in [("a1", 1), ("a1", 2), ("a1", 3), ("a2", 1), ("b1", 1)]:
        shares.add((key[0], key, "run"), (key, number), 10)
    assert shares.take_for(("a", "a1", "run"), 10) is None
    assert shares.take_for(("a", "a2", "run"), 10) == ("a1", 3)
    assert [shares.take_for(("b", "b1", "run"), 10) for _ in range(2)] == [("a1", 2), None]
    assert shares.take_for(("c", "c1", "run"), 10) in [("a1", 1), ("a2", 1)]
