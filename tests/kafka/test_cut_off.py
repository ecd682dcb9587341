"""An edge that stops hearing from Kafka, or can no longer read what it hears."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.fetch import FetchRequest

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.layout import Topics
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.commands import RevokeKey
from tests.support.agents.agent import Agent, C
from tests.support.cluster import Cluster
from tests.support.deployment import http
from tests.support.kafka_records import NEWER_SCHEMA, write
from tests.support.ledger_workers import KEY, ORG, SECRET
from tests.support.processes import eventually
from tests.support.waiting import eventually_async


async def test_a_revocation_gets_round_a_half_open_connection(ledgers):
    await ledgers.open()
    for connection in ledgers.link._log._directory._consumer._client._conns.values():
        connection._writer.transport.pause_reading()
    await ledgers.link.change(RevokeKey(org_id=ORG, actor="test", key_id=KEY))  # which waits for the directory
    assert await ledgers.link.key(SECRET) is None


async def test_a_directory_that_stays_silent_is_no_longer_trusted_for_keys(ledgers, monkeypatch):
    await ledgers.open()
    send, link = AIOKafkaConnection.send, ledgers.link

    def lose_the_directory(connection, request, *args, **options):
        if isinstance(request, FetchRequest) and request.topics[0][0] == ledgers.topics.directory:
            return asyncio.wait_for(asyncio.Event().wait(), 3)
        return send(connection, request, *args, **options)

    async def refused():
        try:
            await link.key(SECRET)
        except LogUnavailableError:
            return True

    monkeypatch.setattr(link, "_max_silence", 2)
    monkeypatch.setattr(AIOKafkaConnection, "send", lose_the_directory)
    await eventually_async(refused, 30)
    assert (await ledgers.call("run")).outcome == "admitted"  # the ledger knows the key for itself


def test_an_edge_that_can_no_longer_read_fails_its_probes_and_writes_its_settlements(tmp_path, broker, provider):
    with Cluster(tmp_path, broker, provider.environment(), edges=1, ledgers=1) as cluster, ThreadPoolExecutor() as pool:
        agent, [edge] = Agent(cluster.new_org(), provider), cluster.edge_processes
        call = pool.submit(agent.chat, gate=agent.tag)
        eventually(lambda: agent.seen)
        settings = KafkaSettings(kafka=broker, topic_prefix=cluster.prefix)
        asyncio.run(write(settings, Topics(cluster.prefix).directory, NEWER_SCHEMA, key=b"a/key/b"))
        probes = f"{edge.url}/healthz", f"{edge.url}/readyz", f"{cluster.console}/readyz"
        try:
            eventually(lambda: all(http.get(url).status_code == 503 for url in probes))
        finally:
            provider.release(agent.tag)
        call.result()
        query = "SELECT cost_usd, estimated FROM receipts WHERE kind = 'served'"
        [served] = eventually(lambda: json.loads(cluster.command("sql", "--json", query).stdout))
        assert (Decimal(served["cost_usd"]), served["estimated"]) == (C, False)
