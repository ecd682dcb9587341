"""`migrate` on a real broker, and what every process checks of the topics before it starts."""

import asyncio

import pytest
from aiokafka.admin import NewPartitions
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from pydantic import ValidationError

from infra.local.kafka import free_ports
from runbreaker.log.kafka.feed import KafkaFeed
from runbreaker.log.kafka.layout import Topics, administer, partition_counts, require_layout
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.errors import SetupError
from tests.support.waiting import eventually_async

DAY = 86_400_000


async def config_of(settings, topic):
    async with administer(settings) as admin:
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    return {name: value for name, value, *_ in response.resources[0][4]}


async def becomes(settings, topic, expected):
    async def has_it():
        return expected.items() <= (await config_of(settings, topic)).items()

    await eventually_async(has_it)


async def counts(settings):
    async with administer(settings) as admin:
        return {
            name: n for name, n in (await partition_counts(admin)).items() if name.startswith(settings.topic_prefix)
        }


async def test_migrates_at_the_same_moment_agree_and_lay_out_what_the_guarantees_need(settings):
    first, second = await asyncio.gather(*(migrate(settings, TopicSettings(partitions=2)) for _ in range(2)))
    topics = Topics(settings.topic_prefix)

    assert first == second == await require_layout(settings) == await migrate(settings, TopicSettings())
    assert await counts(settings) == first.counts(topics) | {topics.layout: 1}
    commands = await config_of(settings, topics.commands)
    assert (commands["message.timestamp.type"], commands["cleanup.policy"]) == ("LogAppendTime", "delete")
    assert commands["unclean.leader.election.enable"] == "false"
    for topic in topics.commands, topics.events:
        assert {"retention.ms": "-1", "retention.bytes": "-1"}.items() <= (await config_of(settings, topic)).items()
    assert first.keep_ms == {topics.commands: 7 * DAY}
    for topic in first.counts(topics).keys() - {topics.replies}:
        assert (await config_of(settings, topic))["flush.messages"] == "1"  # this broker has the only copy
    for topic in (topics.directory, *topics.changelogs.values()):
        config = await config_of(settings, topic)
        assert (config["cleanup.policy"], config["message.timestamp.type"]) == ("compact", "LogAppendTime")


async def test_a_repeat_restores_what_is_required_and_keeps_what_the_operator_chose(settings):
    await migrate(settings, TopicSettings(partitions=1))
    commands = Topics(settings.topic_prefix).commands
    own = {"retention.ms": str(30 * DAY), "compression.type": "gzip", "message.timestamp.type": "CreateTime"}
    async with administer(settings) as admin:
        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, commands, own)])
    await becomes(settings, commands, own)

    for _ in range(2):
        assert (await migrate(settings, TopicSettings())).keep_ms == {commands: 30 * DAY}
        await becomes(settings, commands, own | {"message.timestamp.type": "LogAppendTime", "retention.ms": "-1"})

    assert (await migrate(settings, TopicSettings(commands_retention_days=9))).keep_ms == {commands: 9 * DAY}
    await becomes(settings, commands, {"retention.ms": "-1", "compression.type": "gzip"})


async def test_one_setting_bounds_events_and_trips_but_not_commands(settings):
    topics = Topics(settings.topic_prefix)
    for days, of_trips in (90, 30), (2, 2):
        layout = await migrate(settings, TopicSettings(partitions=1, retention_days=days))
        assert layout.keep_ms == {topics.events: days * DAY, topics.commands: 7 * DAY}
        await becomes(settings, topics.trips, {"retention.ms": str(of_trips * DAY)})
        await becomes(settings, topics.events, {"retention.ms": "-1"})


async def test_the_number_of_partitions_is_fixed_even_if_every_topic_is_grown_alike(settings):
    layout = await migrate(settings, TopicSettings(partitions=1))
    with pytest.raises(SetupError, match="has 1 partitions, and cannot change to 2"):
        await migrate(settings, TopicSettings(partitions=2))

    grown = [topic for topic, count in layout.counts(Topics(settings.topic_prefix)).items() if count == 1]
    async with administer(settings) as admin:
        await admin.create_partitions({topic: NewPartitions(2) for topic in grown})

    async def has_grown():
        found = await counts(settings)
        return all(found[topic] == 2 for topic in grown)

    await eventually_async(has_grown)
    for start in (
        lambda: KafkaLog(settings).start("sender", 0, print),
        KafkaFeed(settings, "history").start,
        lambda: migrate(settings, TopicSettings()),
    ):
        with pytest.raises(SetupError, match="has 2 partitions, but this installation was laid out with 1"):
            await start()


async def test_a_lost_topic_is_made_again_only_if_it_held_no_money(settings):
    await migrate(settings, TopicSettings(partitions=1))
    topics = Topics(settings.topic_prefix)

    async def delete(topic):
        async def gone():
            return topic not in await counts(settings)

        async with administer(settings) as admin:
            await admin.delete_topics([topic])
        await eventually_async(gone)

    await delete(topics.trips)
    with pytest.raises(SetupError, match=f"{topics.trips} is missing"):
        await require_layout(settings)
    await migrate(settings, TopicSettings())
    await require_layout(settings)

    await delete(topics.changelogs["runs"])
    with pytest.raises(SetupError, match="would forget money"):
        await migrate(settings, TopicSettings())
    assert topics.changelogs["runs"] not in await counts(settings)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (TopicSettings(replication_factor=9), "RUNBREAKER_REPLICATION_FACTOR is 9, but Kafka has"),
        (TopicSettings(replication_factor=1, min_insync_replicas=2), "no record could ever be written"),
    ],
)
async def test_replication_that_cannot_work_creates_nothing(settings, wanted, message):
    with pytest.raises(SetupError, match=message):
        await migrate(settings, wanted)
    assert await counts(settings) == {}


async def test_a_start_says_what_is_missing(settings):
    with pytest.raises(SetupError, match="Run `runbreaker migrate` first"):
        await require_layout(settings)
    (port,) = free_ports(1)
    with pytest.raises(SetupError, match=rf"127\.0\.0\.1:{port}: .*Check that Kafka is running"):
        await require_layout(KafkaSettings(kafka=f"127.0.0.1:{port}"))
    with pytest.raises(SetupError, match="Set RUNBREAKER_KAFKA"):
        await require_layout(KafkaSettings())


async def test_one_bootstrap_server_that_answers_is_enough(settings):
    layout = await migrate(settings, TopicSettings(partitions=1))
    servers = f"127.0.0.1:{free_ports(1)[0]}, {settings.kafka}"
    assert await require_layout(KafkaSettings(kafka=servers, topic_prefix=settings.topic_prefix)) == layout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kafka": "kafka://broker:9092"}, "HOST:PORT"),
        ({"kafka": "broker"}, "HOST:PORT"),
        ({"kafka": "broker:99999"}, "HOST:PORT"),
        ({"topic_prefix": "a b"}, "topic_prefix"),
        ({"kafka_ca_file": __file__}, "RUNBREAKER_KAFKA_TLS"),
        ({"kafka_tls": True, "kafka_key_file": __file__}, "RUNBREAKER_KAFKA_CERT_FILE"),
        ({"kafka_username": "me", "kafka_password": "secret"}, "RUNBREAKER_KAFKA_SASL_MECHANISM"),
    ],
)
def test_bad_or_half_given_settings_are_refused(values, message):
    with pytest.raises(ValidationError, match=message):
        KafkaSettings(**values)
