"""The ledger's events from Kafka. The members of a consumer group share the partitions."""

import asyncio
import logging
from typing import Final

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.connection import REQUEST_SECONDS, client_options, close
from runbreaker.log.kafka.layout import Topics, require_layout
from runbreaker.log.kafka.marks import MEMBER_ID
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.codec import EVENTS, MalformedError, NewerSchemaError
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.events import Events
from runbreaker.schemas.fields import partition_of

# A poll decodes what it returns without a pause, on a loop that also serves pages.
_POLL_RECORDS: Final = 20
_SESSION_MS: Final = 10_000

logger = logging.getLogger(__name__)


class KafkaFeed:
    """`group` is named under the topic prefix. With none, every partition is read from its start and none committed.

    With `until_now`, `lag` counts only the records that were there at `start`.
    """

    def __init__(self, settings: KafkaSettings, group: str | None, *, until_now: bool = False) -> None:
        self._until_now = until_now
        self._first_ends: dict[TopicPartition, int] = {}
        self._settings = settings
        self._options = client_options(settings)
        self._topic = Topics(settings.topic_prefix).events
        self._group = None if group is None else f"{settings.topic_prefix}.{group}"
        self._partitions = 0
        self._polled: dict[TopicPartition, int] = {}

    async def start(self) -> None:
        partitions = (await require_layout(self._settings)).partitions
        self._consumer = AIOKafkaConsumer(
            # A join may wait out a whole session.
            **self._options | {"client_id": MEMBER_ID, "request_timeout_ms": 2 * _SESSION_MS},
            group_id=self._group,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            session_timeout_ms=_SESSION_MS,
            heartbeat_interval_ms=1000,
        )
        self._partitions = partitions
        every = [TopicPartition(self._topic, number) for number in range(partitions)]
        try:
            await self._consumer.start()
            if self._until_now:
                self._first_ends = await self._consumer.end_offsets(every)
        except KafkaError as error:
            await self.stop()
            raise SetupError(f"Could not read {self._topic} from Kafka: {error!r}") from None
        # Subscribing before the start would make it wait until the group has dropped a member that was killed.
        if self._group is None:
            self._consumer.assign(every)
        else:
            self._consumer.subscribe([self._topic])

    async def poll(self, timeout: float) -> list[Events]:
        try:
            # aiokafka's own timeout does not count the wait for a rebalance, which lasts as long as an outage.
            async with asyncio.timeout(timeout + 1):
                fetched = await self._consumer.getmany(timeout_ms=timeout * 1000, max_records=_POLL_RECORDS)
        except TimeoutError:
            return []
        except KafkaError as error:
            logger.warning("Could not read %s; trying again: %r", self._topic, error)
            await asyncio.sleep(max(timeout, 1))
            return []
        events = []
        for record in (record for records in fetched.values() for record in records):
            try:
                events.append(EVENTS.decode(record.value or b""))
            except MalformedError as error:  # if the ledger wrote it, the history reports the gap in seq
                logger.error("Skipped offset %d of %s-%d: %s", record.offset, self._topic, record.partition, error)
            except NewerSchemaError:
                for where, records in fetched.items():
                    self._consumer.seek(where, records[0].offset)
                raise
        self._polled |= {where: records[-1].offset + 1 for where, records in fetched.items()}
        return events

    async def commit(self) -> None:
        """Raises nothing: what could not be committed only comes again."""
        polled, self._polled = self._polled, {}
        if self._group is None:
            return
        assigned = self._consumer.assignment()
        offsets = {where: offset for where, offset in polled.items() if where in assigned}
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                if offsets:
                    await self._consumer.commit(offsets)
        except (KafkaError, TimeoutError) as error:
            self._polled = offsets | self._polled
            logger.info("The position in %s is not committed yet: %s", self._topic, type(error).__name__)

    def owns(self, org_id: str) -> bool:
        if not self._partitions:
            return False
        return TopicPartition(self._topic, partition_of(org_id, self._partitions)) in self._consumer.assignment()

    async def lag(self) -> int:
        """Over this member's partitions. Raises LogUnavailableError."""
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                assigned = list(self._consumer.assignment())
                ends = self._first_ends or await self._consumer.end_offsets(assigned)
                return sum([max(0, ends[where] - await self._consumer.position(where)) for where in assigned])
        except (KafkaError, TimeoutError) as error:
            raise LogUnavailableError(f"the end of {self._topic} could not be read: {error!r}") from None

    async def stop(self) -> None:
        if self._partitions:
            self._partitions = 0
            await close(self._consumer.stop())
