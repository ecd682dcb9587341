"""The topics' names and partition counts, which the first `migrate` records and every process checks at its start."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from runbreaker.ledger.state.store import TABLES
from runbreaker.log.kafka.connection import (
    MAX_RECORD_BYTES,
    REQUEST_SECONDS,
    client_options,
    close,
    patiently,
    require_connection,
)
from runbreaker.log.kafka.hosted import Substitutes
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL

OLDEST_SERVED: Final = 2  # the level of the last release, whose processes may run beside these
TOMBSTONE_SECONDS: Final = 7 * 86_400
_KAFKAS_TOMBSTONE_SECONDS: Final = 86_400


class Topics:
    def __init__(self, prefix: str) -> None:
        self.commands = f"{prefix}.commands"
        self.replies = f"{prefix}.replies"
        self.events = f"{prefix}.events"
        self.trips = f"{prefix}.trips"
        self.directory = f"{prefix}.directory"
        self.layout = f"{prefix}.layout"
        self.changelogs = {table: f"{prefix}.table.{table}" for table in TABLES}
        self.trimmed = self.commands, self.events  # Kafka must not delete these by age: they may be unread


class Layout(msgspec.Struct, frozen=True):
    """A record of the layout topic, as JSON. `id` tells this installation's local state from another's."""

    id: str
    partitions: int
    # Many, so that few senders share one and are woken by each other's answers.
    reply_partitions: int = 32
    level: int = 1  # the log holds an adoption of this level, and perhaps of later ones
    substitutes: Substitutes = {}
    keep_ms: dict[str, int] = {}  # by topic: the age at which `trimming` deletes a record that has been read

    @property
    def tombstone_seconds(self) -> int:
        """A worker's local tables can be caught up only if they are younger than this."""
        return _KAFKAS_TOMBSTONE_SECONDS if "delete.retention.ms" in self.substitutes else TOMBSTONE_SECONDS

    @property
    def record_bytes(self) -> int:
        return int(self.substitutes.get("max.message.bytes") or MAX_RECORD_BYTES)

    def counts(self, topics: Topics) -> dict[str, int]:
        by_organization = [topics.commands, topics.events, topics.trips, topics.directory, *topics.changelogs.values()]
        return dict.fromkeys(by_organization, self.partitions) | {topics.replies: self.reply_partitions}


async def require_layout(settings: KafkaSettings) -> Layout:
    """The layout, or SetupError if Kafka is out of reach or its topics are not as `migrate` left them."""
    topics = Topics(settings.topic_prefix)
    async with administer(settings) as admin:
        found = await partition_counts(admin)
        layout = await read_layout(settings) if topics.layout in found else None
    if layout is None:
        raise SetupError(
            f"Kafka at {settings.kafka} has no topics for runbreaker (prefix {settings.topic_prefix!r}), or this user "
            "may not see them. Run `runbreaker migrate` first."
        )
    if layout.level > LEVEL:
        raise SetupError("A later release of runbreaker made this installation. Upgrade this process.")
    if layout.level < OLDEST_SERVED:
        raise SetupError("An earlier release made this installation. Run `runbreaker migrate` from this one first.")
    for topic, count in layout.counts(topics).items():
        if topic not in found:
            raise SetupError(f"The topic {topic} is missing, or this user may not see it. Run `runbreaker migrate`.")
        require_count(topic, found[topic], count)
    return layout


def require_count(topic: str, found: int, expected: int) -> None:
    if found != expected:
        raise SetupError(
            f"The topic {topic} has {found} partitions, but this installation was laid out with {expected}. "
            "The number is fixed at the first `runbreaker migrate`, since it decides where each organization's "
            "money is kept. Restore the topic, or start a new installation under another RUNBREAKER_TOPIC_PREFIX."
        )


@asynccontextmanager
async def administer(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    """An admin client. Any of Kafka's errors inside becomes a SetupError."""
    await require_connection(settings)
    admin = AIOKafkaAdminClient(**client_options(settings))
    try:
        await admin.start()
        yield admin
    except (KafkaError, TimeoutError) as error:
        raise SetupError(
            f"Kafka at {settings.kafka} accepted a connection, but then failed: {error!r}. Check that the brokers' "
            "advertised addresses can be reached from here, and this user's permissions."
        ) from None
    finally:
        await close(admin.close())


async def partition_counts(admin: AIOKafkaAdminClient) -> dict[str, int]:
    """Asks for all topics, since asking for one by name makes some brokers create it."""
    return {topic["topic"]: len(topic["partitions"]) for topic in await patiently(admin.describe_topics)}


async def read_layout(settings: KafkaSettings) -> Layout | None:
    """The first record counts. Later ones raise the level, or change how long records are kept."""
    where = TopicPartition(Topics(settings.topic_prefix).layout, 0)
    reader = AIOKafkaConsumer(**client_options(settings), auto_offset_reset="earliest", fetch_max_wait_ms=10)
    try:
        await reader.start()
        if not (end := (await reader.end_offsets([where]))[where]):
            return None
        reader.assign([where])
        async with asyncio.timeout(REQUEST_SECONDS):
            records = [await reader.getone() for _ in range(end)]
        layouts = [msgspec.json.decode(record.value or b"", type=Layout) for record in records]
        level = max(each.level for each in layouts)
        return msgspec.structs.replace(layouts[0], level=level, keep_ms=layouts[-1].keep_ms)
    except msgspec.DecodeError as error:
        raise SetupError(f"The topic {where.topic} was not written by `runbreaker migrate`: {error}") from None
    finally:
        await close(reader.stop())
