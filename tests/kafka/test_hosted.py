"""Hosted services' rules for topics, put in front of the real broker, and Amazon MSK's token."""

import asyncio
import base64
import time
from types import SimpleNamespace

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import PolicyViolationError
from yarl import URL

from runbreaker.log.kafka.oauth import Tokens
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.errors import SetupError
from tests.support.ledger_workers import LedgerWorkers

MIB = 1 << 20


def large_segments(name, value):
    """As Confluent Cloud."""
    least, most = {"segment.bytes": 50 * MIB}, {"max.message.bytes": 8 * MIB}
    fixed = name in ("unclean.leader.election.enable", "min.cleanable.dirty.ratio")
    return not (fixed or (name in least and int(value) < least[name]) or (name in most and int(value) > most[name]))


def few_settings(name, value):
    """As MSK Serverless."""
    open_to_change = ("cleanup.policy", "message.timestamp.type", "retention.bytes", "retention.ms")
    return name in open_to_change or (name == "max.message.bytes" and int(value) <= 8 * MIB)


def enforce(monkeypatch, allows):
    create, alter = AIOKafkaAdminClient.create_topics, AIOKafkaAdminClient.alter_configs

    async def create_topics(admin, topics, **options):
        for topic in topics:
            if refused := [each for each in topic.topic_configs.items() if not allows(*each)]:
                return SimpleNamespace(topic_errors=[(topic.name, PolicyViolationError.errno, str(refused))])
        return await create(admin, topics, **options)

    async def alter_configs(admin, resources):
        assert all(allows(*each) for resource in resources for each in resource.configs.items())
        return await alter(admin, resources)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", create_topics)
    monkeypatch.setattr(AIOKafkaAdminClient, "alter_configs", alter_configs)


@pytest.mark.parametrize(("allows", "tombstone_days"), [(large_segments, 7), (few_settings, 1)])
async def test_migrate_makes_do_with_what_the_service_allows(settings, tmp_path, monkeypatch, allows, tombstone_days):
    enforce(monkeypatch, allows)
    async with LedgerWorkers(settings, tmp_path) as ledgers:
        layout = await migrate(settings, TopicSettings(commands_retention_days=9))
        assert (layout.record_bytes, layout.tombstone_seconds) == (8 * MIB, tombstone_days * 86_400)
        await ledgers.open()
        assert (await ledgers.call("run")).outcome == "admitted"


async def test_a_service_that_cannot_compact_is_refused(settings, monkeypatch):
    enforce(monkeypatch, lambda name, value: value != "compact")
    with pytest.raises(SetupError, match=r"Kafka refused to create the topic .*compact"):
        await migrate(settings, TopicSettings())


async def test_msks_token_is_a_presigned_request_and_connections_take_turns(monkeypatch):
    variables = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    monkeypatch.setattr("os.environ", variables)
    tokens = Tokens(KafkaSettings(kafka_sasl_mechanism="OAUTHBEARER", kafka_aws_region="eu-west-1"))
    token, began = await tokens.token(), time.monotonic()
    assert await asyncio.gather(*(tokens.token() for _ in range(5))) == [token] * 5
    assert time.monotonic() - began > 0.99  # four new connections a second
    url = URL(base64.urlsafe_b64decode(f"{token}==").decode())
    assert (url.host, url.query["Action"]) == ("kafka.eu-west-1.amazonaws.com", "kafka-cluster:Connect")
    assert url.query["X-Amz-Credential"].endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert (url.query["X-Amz-Expires"], len(url.query["X-Amz-Signature"])) == ("900", 64)
