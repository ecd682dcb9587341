"""`migrate` for Kafka: creates the topics, and keeps their settings as the guarantees need them."""

import asyncio
import logging
import secrets
from typing import Any, Final

import msgspec
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code
from msgspec.structs import replace

from runbreaker.log.kafka.acls import allow_subscriber
from runbreaker.log.kafka.adoption import append_adoption, require_no_older
from runbreaker.log.kafka.connection import MAX_RECORD_BYTES, client_options, close
from runbreaker.log.kafka.hosted import Config, Substitutes, find_substitutes, substituted
from runbreaker.log.kafka.layout import (
    OLDEST_SERVED,
    TOMBSTONE_SECONDS,
    Layout,
    Topics,
    administer,
    partition_counts,
    read_layout,
    require_count,
)
from runbreaker.log.kafka.settings import DEFAULT_PARTITIONS, KafkaSettings, TopicSettings
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL

_MINUTE: Final = 60_000
_DAY: Final = 1440 * _MINUTE
_SET_ON_TOPIC: Final = 1  # DescribeConfigs' source for a value that is not inherited from the broker
_SETTLE_SECONDS: Final = 60

logger = logging.getLogger(__name__)


async def migrate(settings: KafkaSettings, wanted: TopicSettings) -> Layout:
    """Safe to repeat. A topic that exists keeps its retention and replication unless `wanted` names them."""
    topics = Topics(settings.topic_prefix)
    async with administer(settings) as admin:
        found = await partition_counts(admin)
        recorded = await read_layout(settings) if topics.layout in found else None
        partitions = wanted.partitions or found.get(topics.commands, DEFAULT_PARTITIONS)
        # Older processes may be using topics whose layout record alone was lost.
        layout = recorded or Layout(secrets.token_hex(8), partitions, level=1 if topics.commands in found else LEVEL)
        if wanted.partitions not in (None, layout.partitions):
            raise SetupError(
                f"This installation has {layout.partitions} partitions, and cannot change to {wanted.partitions}: "
                "the number decides where each organization's money is kept. Nothing was changed."
            )
        counts = layout.counts(topics) | {topics.layout: 1}
        missing = {topic: count for topic, count in counts.items() if topic not in found}
        for topic in counts.keys() & found.keys():
            require_count(topic, found[topic], counts[topic])
        if recorded:
            _refuse_to_start_afresh(topics, missing)
        else:
            copies = await _copies(admin, wanted)
            usual = [_usual(topics, topic, copies) | _required(topics, topic, copies) for topic in counts]
            substitutes = await find_substitutes(admin, f"{settings.topic_prefix}.trial", copies, usual)
            layout = replace(layout, substitutes=substitutes)
        if layout.level < OLDEST_SERVED:
            await require_no_older(settings, layout.partitions, OLDEST_SERVED)
            layout = replace(layout, level=OLDEST_SERVED)
        own = await _own_configs(admin, [topic for topic in counts if topic in found])
        layout = replace(layout, keep_ms=_ages_to_keep(topics, layout, wanted, own))
        if recorded:  # first, since `_align` takes away the topics' own retention
            layout = await _record(settings, topics, layout)
        await _align(admin, topics, own, wanted, layout.substitutes)
        await _create(admin, topics, missing, wanted, layout.substitutes)
        if wanted.kafka_subscriber:
            await allow_subscriber(admin, settings.topic_prefix, wanted.kafka_subscriber)
        return layout if recorded else await _record(settings, topics, layout)


def _refuse_to_start_afresh(topics: Topics, missing: dict[str, int]) -> None:
    lost = [topic for topic in (topics.commands, topics.directory, *topics.changelogs.values()) if topic in missing]
    if lost:
        raise SetupError(
            f"{', '.join(lost)} held this installation's budgets and is gone. An empty one would forget money that "
            "was spent, so nothing was created. Restore it, or start anew under another RUNBREAKER_TOPIC_PREFIX."
        )


def _required(topics: Topics, topic: str, copies: int) -> Config:
    """What the guarantees rest on. Each migrate puts these back."""
    config = {
        "cleanup.policy": "compact" if topic in (topics.directory, *topics.changelogs.values()) else "delete",
        "unclean.leader.election.enable": "false",
        "max.message.bytes": str(MAX_RECORD_BYTES),
    }
    if config["cleanup.policy"] == "compact":
        config["delete.retention.ms"] = str(TOMBSTONE_SECONDS * 1000)
    # The commands' times are the ledger's clock. The compacted topics are written in transactions, and a broker whose
    # clock steps back would otherwise reject its own commit marker, and leave that transaction open for ever.
    if topic == topics.commands or config["cleanup.policy"] == "compact":
        config["message.timestamp.type"] = "LogAppendTime"
    if topic in (*topics.trimmed, topics.layout):
        config |= {"retention.ms": "-1", "retention.bytes": "-1"}
    if copies == 1 and topic != topics.replies:  # no other broker has what a power cut takes from this one's cache
        config["flush.messages"] = "1"
    return config


def _usual(topics: Topics, topic: str, copies: int) -> Config:
    """Good values for a new topic, which an operator may change."""
    config = {"min.insync.replicas": str(max(1, copies - 1))}
    if topic == topics.replies:
        return config | {"retention.ms": str(10 * _MINUTE), "segment.ms": str(10 * _MINUTE)}
    if _required(topics, topic, copies)["cleanup.policy"] == "compact":
        # A take-over reads all that is not yet compacted, and the open segment never is.
        return config | {"segment.bytes": str(16 << 20), "min.cleanable.dirty.ratio": "0.3"}
    return config | {"retention.bytes": "-1"}


def _chosen(topics: Topics, topic: str, wanted: TopicSettings, *, with_defaults: bool) -> Config:
    config = {} if wanted.min_insync_replicas is None else {"min.insync.replicas": str(wanted.min_insync_replicas)}
    field = {
        topics.commands: "commands_retention_days",
        topics.events: "events_retention_days",
        topics.trips: "trips_retention_days",
    }.get(topic)
    if field is None:
        return config
    days, given = getattr(wanted, field), field in wanted.model_fields_set
    if wanted.retention_ms and topic != topics.commands and not given:  # commands are the ledger's, and not history
        config["retention.ms"] = str(wanted.retention_ms if days is None else min(wanted.retention_ms, days * _DAY))
    elif with_defaults or given:
        config["retention.ms"] = "-1" if days is None else str(days * _DAY)
    return config


def _ages_to_keep(topics: Topics, layout: Layout, wanted: TopicSettings, own: dict[str, Config]) -> dict[str, int]:
    """A retention that an operator or an earlier release set on the topic itself carries over."""
    ages = dict(layout.keep_ms)
    for topic in topics.trimmed:
        config = own.get(topic, {}) | _chosen(topics, topic, wanted, with_defaults=topic not in own)
        if (age := int(config.get("retention.ms", -1))) >= 0:
            ages[topic] = age
    return ages


async def _copies(admin: AIOKafkaAdminClient, wanted: TopicSettings) -> int:
    brokers = len((await admin.describe_cluster())["brokers"])
    copies = wanted.replication_factor or min(3, brokers)
    if copies > brokers:
        raise SetupError(f"RUNBREAKER_REPLICATION_FACTOR is {copies}, but Kafka has {brokers} broker(s) running.")
    _require_enough_copies(wanted, copies)
    return copies


async def _create(
    admin: AIOKafkaAdminClient, topics: Topics, missing: dict[str, int], wanted: TopicSettings, substitutes: Substitutes
) -> None:
    if not missing:
        return
    copies, new = await _copies(admin, wanted), []
    for topic, count in missing.items():
        config = substituted(_usual(topics, topic, copies), substitutes)
        config |= _chosen(topics, topic, wanted, with_defaults=True)
        config |= substituted(_required(topics, topic, copies), substitutes)
        new.append(NewTopic(topic, count, copies, topic_configs=config))
    for topic, code, message in (await admin.create_topics(new)).topic_errors:
        if code != TopicAlreadyExistsError.errno:  # another migrate runs beside this one
            _require_success("create", topic, code, message)
    async with asyncio.timeout(_SETTLE_SECONDS):
        while not missing.keys() <= _led(await admin.describe_topics()):
            await asyncio.sleep(0.05)
    logger.info("Created %d topics, replication factor %d: %s", len(missing), copies, ", ".join(missing))


def _led(described: list[Any]) -> set[str]:
    return {topic["topic"] for topic in described if all(each["leader"] >= 0 for each in topic["partitions"])}


async def _own_configs(admin: AIOKafkaAdminClient, existing: list[str]) -> dict[str, Config]:
    """By topic, the settings that it does not inherit from the broker."""
    resources, configs = [ConfigResource(ConfigResourceType.TOPIC, each) for each in existing], {}
    for response in await admin.describe_configs(resources) if resources else ():
        for code, message, _, topic, entries in response.resources:
            _require_success("read the settings of", topic, code, message)
            configs[topic] = {name: value for name, value, _, source, *_ in entries if source == _SET_ON_TOPIC}
    return configs


async def _align(
    admin: AIOKafkaAdminClient, topics: Topics, own: dict[str, Config], wanted: TopicSettings, substitutes: Substitutes
) -> None:
    changes = []
    for described in await admin.describe_topics(list(own)) if own else ():
        topic, copies = described["topic"], len(described["partitions"][0]["replicas"])
        _require_enough_copies(wanted, copies)
        if wanted.replication_factor not in (None, copies):
            logger.warning("%s keeps its replication factor of %d; kafka-reassign-partitions changes it", topic, copies)
        # AlterConfigs replaces all of a topic's own values, so the operator's are sent back with ours.
        config = own[topic] | _chosen(topics, topic, wanted, with_defaults=False)
        config |= substituted(_required(topics, topic, copies), substitutes)
        if config != own[topic]:
            logger.info("Setting on %s: %s", topic, dict(config.items() - own[topic].items()))
            changes.append(ConfigResource(ConfigResourceType.TOPIC, topic, config))
    for response in await admin.alter_configs(changes) if changes else ():
        for code, message, _, topic in response.resources:
            _require_success("change the settings of", topic, code, message)


async def _record(settings: KafkaSettings, topics: Topics, layout: Layout) -> Layout:
    """The first record is written last of all, so that it means a finished migrate. Of two at once, one counts."""
    recorded = await read_layout(settings)  # which also waits for the new topic's leader to serve
    if recorded and (recorded.id != layout.id or recorded == layout):
        return recorded
    if not recorded or recorded.level < layout.level:
        await append_adoption(settings, layout.partitions, layout.level)
    producer = AIOKafkaProducer(**client_options(settings), acks="all")
    try:
        await producer.start()
        await producer.send_and_wait(topics.layout, msgspec.json.encode(layout), partition=0)
    finally:
        await close(producer.stop())
    return await read_layout(settings) or layout


def _require_enough_copies(wanted: TopicSettings, copies: int) -> None:
    if (wanted.min_insync_replicas or 1) > copies:
        raise SetupError(
            f"RUNBREAKER_MIN_INSYNC_REPLICAS is {wanted.min_insync_replicas}, but the replication factor is {copies}: "
            "no record could ever be written."
        )


def _require_success(action: str, topic: str, code: int, message: str | None) -> None:
    if code:
        raise SetupError(f"Kafka refused to {action} the topic {topic}: {message or for_code(code).__name__}")
