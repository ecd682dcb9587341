"""Deletes old commands and events. Kafka's own retention would also delete those that nobody has read yet."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Final

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import RecordsToDelete

from runbreaker.log.clock import steady_time
from runbreaker.log.kafka.connection import client_options, close
from runbreaker.log.kafka.layout import Topics, administer, read_layout
from runbreaker.log.kafka.settings import KafkaSettings

_TRIM_SECONDS: Final = 300

logger = logging.getLogger(__name__)


async def keep_topics_trimmed(settings: KafkaSettings, checkpointed: Callable[[], Mapping[int, int]]) -> None:
    """Until cancelled. `checkpointed()` gives, for each partition to trim, the offset that its checkpoint covers."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        try:
            await trim(settings, checkpointed())
        except Exception as error:  # nothing is at stake but disk, so the worker goes on
            logger.warning("Old commands and events were not deleted, so their topics grow: %s", error)


async def trim(settings: KafkaSettings, checkpointed: Mapping[int, int]) -> None:
    topics = Topics(settings.topic_prefix)
    if not checkpointed or (layout := await read_layout(settings)) is None:  # read anew, as `migrate` may change it
        return
    async with administer(settings) as admin:
        done = {TopicPartition(topics.commands, number): offset for number, offset in checkpointed.items()}
        if topics.events in layout.keep_ms:
            events = [TopicPartition(topics.events, number) for number in checkpointed]
            stored = await admin.list_consumer_group_offsets(f"{settings.topic_prefix}.history", partitions=events)
            done |= {where: committed.offset for where, committed in stored.items()}
        now = int(steady_time() * 1000)
        since = {
            where: max(0, now - layout.keep_ms[where.topic])
            for where, offset in done.items()
            if offset > 0 and where.topic in layout.keep_ms
        }
        if not since:
            return
        reader = AIOKafkaConsumer(**client_options(settings))
        try:
            await reader.start()
            young = await reader.offsets_for_times(since)
        finally:
            await close(reader.stop())
        ends = {where: min(done[where], first.offset) if first else done[where] for where, first in young.items()}
        await admin.delete_records({where: RecordsToDelete(end) for where, end in ends.items()})
