"""What real networks and brokers do: they drop idle connections in silence, and compress what they are sent."""

import asyncio

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from infra.local.kafka import LocalKafka
from runbreaker.edge.settings import EdgeSettings
from runbreaker.log.kafka import connection
from runbreaker.log.kafka.appender import Appender
from runbreaker.log.kafka.feed import KafkaFeed
from runbreaker.log.kafka.layout import Topics, administer
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Check, Commands, RunTerms, Tick
from tests.support.ledger_workers import COST, KEY, ORG, LedgerWorkers
from tests.support.tools.broker import fresh_prefix
from tests.support.tools.network import Network
from tests.support.waiting import eventually_async


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    kafka = LocalKafka(tmp_path_factory.mktemp("kafka"), relayed=["RELAYED"], properties={"compression.type": "zstd"})
    kafka.start()
    try:
        with Network(kafka.to_relay("RELAYED")) as network:
            yield kafka.servers("RELAYED"), network
    finally:
        kafka.kill()


@pytest.fixture
def settings(relayed):
    return KafkaSettings(kafka=relayed[0], topic_prefix=fresh_prefix())


async def test_every_client_reads_what_the_broker_has_compressed(settings, tmp_path):
    await migrate(settings, TopicSettings(partitions=1))
    topics = Topics(settings.topic_prefix)
    codecs = {topics.replies: "lz4", topics.events: "snappy", topics.directory: "gzip"}  # and zstd for the rest
    async with administer(settings) as admin:
        await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, topic, {"compression.type": codecs[topic]}) for topic in codecs]
        )
    async with LedgerWorkers(settings, tmp_path) as ledgers:
        worker = await ledgers.open()
        await ledgers.call("run")
        worker.stop()
        ledgers.start_worker()
        assert (await ledgers.call("run")).run_spent == COST
        await (feed := KafkaFeed(settings, None)).start()
        await eventually_async(lambda: feed.poll(0.1))
        await feed.stop()


async def test_an_idle_connection_is_closed_before_the_network_can_drop_it(settings, relayed, monkeypatch):
    assert connection.client_options(settings)["connections_max_idle_ms"] < 60_000
    await migrate(settings, TopicSettings(partitions=1))
    monkeypatch.setattr(connection, "_IDLE_SECONDS", 0.5)
    appender = Appender(connection.client_options(settings), Topics(settings.topic_prefix).commands)
    for _ in range(2):
        await appender.append(0, Commands("me", 0, [Tick()]), 2)  # it tries only once
        await asyncio.sleep(1.5)
        relayed[1].drop_idle(1)
    await appender.stop()


async def test_a_call_is_answered_even_if_every_idle_connection_was_dropped_sooner(settings, relayed, tmp_path):
    async with LedgerWorkers(settings, tmp_path) as ledgers:
        await ledgers.open()
        await (link := Link(KafkaLog(settings), ledger_wait=EdgeSettings().ledger_wait_seconds)).start()
        for drop in False, True:
            if drop:
                await asyncio.sleep(3)
                assert relayed[1].drop_idle(1.5)
            assert (await link.request(Check(org_id=ORG, key_id=KEY, run=RunTerms("run")))).outcome == "admitted"
        await link.stop(0)
