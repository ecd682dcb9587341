"""The fan-outs, over two edges, while the worker that holds their runs is killed."""

import asyncio
from decimal import Decimal

from tests.support.agents.fan_outs import FAN_OUTS, fan_out_on, prepare
from tests.support.cluster import Cluster
from tests.support.processes import eventually


async def test_no_fan_out_passes_its_bound_through_a_failover(tmp_path, broker, provider):
    settings = provider.environment() | {"RUNBREAKER_PARTITIONS": 1}
    with Cluster(tmp_path, broker, settings) as cluster:
        orgs = {name: cluster.new_org() for name in FAN_OUTS}
        headers = {name: prepare(FAN_OUTS[name], org) for name, org in orgs.items()}
        worker, all_under_way = eventually(lambda: cluster.owner_of(0)), asyncio.Barrier(len(FAN_OUTS))

        async def midway():
            if await all_under_way.wait() == 0:
                worker.kill()

        results = await asyncio.gather(
            *(fan_out_on(FAN_OUTS[name], cluster.edges, headers[name], provider, midway) for name in FAN_OUTS)
        )
        assert eventually(lambda: cluster.owner_of(0)) is not worker
        for (name, fan_out), (replies, bill) in zip(FAN_OUTS.items(), results, strict=True):
            assert bill <= fan_out.bound, name
            assert 200 in {status for status, _ in replies}, name
            if fan_out.under == "run" and name != "streams":
                assert abs(Decimal(orgs[name].run("r")["spent_usd"]) - Decimal(bill)) < Decimal("1e-9"), name
