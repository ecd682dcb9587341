"""A step of the broker's clock, which times the log."""

import asyncio
import os

from infra.local.kafka import LocalKafka
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.commands import Hold, RunTerms
from tests.support.ledger_workers import KEY, ORG, LedgerWorkers
from tests.support.tools.broker import fresh_prefix
from tests.support.tools.clocks import SteppedClock
from tests.support.waiting import eventually_async


async def test_the_ledger_rides_out_a_broker_that_is_8_hours_ahead_for_3_seconds(tmp_path):
    clock, kafka = SteppedClock(tmp_path, lazy=True), LocalKafka(tmp_path / "kafka")
    kafka.brokers[0].environment = os.environ | clock.variables
    settings = KafkaSettings(kafka=kafka.bootstrap, topic_prefix=fresh_prefix())
    with kafka:
        async with LedgerWorkers(settings, tmp_path) as ledgers:
            worker = await ledgers.open()
            await ledgers.call("run")
            clock.set_ahead(8 * 3600)
            for _ in range(3):
                assert (await ledgers.call("run")).outcome == "admitted"
                await asyncio.sleep(1)
            clock.set_ahead(0)
            await ledgers.call("run")
            await ledgers.link.request(Hold(org_id=ORG, key_id=KEY, run=RunTerms("run"), amount=1, ttl=1))

            async def lapsed():
                return not (await ledgers.inspect("run")).runs[0].held

            await eventually_async(lapsed)
            assert (await ledgers.inspect("run")).runs[0].state == "open"
            assert "clock" in worker.output
