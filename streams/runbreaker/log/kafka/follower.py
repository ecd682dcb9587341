"""Follows fixed partitions for as long as a process lives, through outages and through brokers changing address."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from runbreaker.log.kafka.connection import close

_POLL_MS: Final = 1000
_REQUEST_MS: Final = 3000  # then a connection counts as half open, and another is made
# aiokafka reconnects by itself, but only to brokers it has known. A new client asks the bootstrap servers again.
_RECONNECT_SECONDS: Final = 15

logger = logging.getLogger(__name__)


class Follower:
    """Hands committed records to `on_records`, in order, from `positions` on. If that raises, `task` ends with it."""

    def __init__(
        self,
        options: dict[str, Any],
        positions: dict[TopicPartition, int],
        on_records: Callable[[Sequence[ConsumerRecord]], None],
    ) -> None:
        self._options = options | {"request_timeout_ms": _REQUEST_MS}
        self._positions = dict(positions)
        self._on_records = on_records
        self._consumer: AIOKafkaConsumer | None = None
        # For each partition, since their leaders may be different brokers.
        self._heard_at = dict.fromkeys(positions, time.monotonic())
        self._polled_at: dict[TopicPartition, int] = {}
        self._all_heard_at = time.monotonic()
        self.task = asyncio.create_task(self._follow())

    def silent_for(self) -> float:
        return time.monotonic() - self._all_heard_at

    async def reach(self, ends: dict[TopicPartition, int]) -> None:
        """Wait until every record before these offsets has been handed over."""
        for where, end in ends.items():
            while await self._position(where) < end:
                if self.task.done():
                    self.task.result()
                await asyncio.sleep(0.002)

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _position(self, where: TopicPartition) -> int:
        # The consumer's own position also counts transaction markers, which are never handed over.
        live = self._consumer is not None and not self.task.done()
        return int(await self._consumer.position(where)) if live and self._consumer else self._positions[where]

    async def _follow(self) -> None:
        while True:
            consumer = AIOKafkaConsumer(
                **self._options,
                isolation_level="read_committed",
                auto_offset_reset="earliest",
                enable_auto_commit=False,
                fetch_max_wait_ms=_POLL_MS,
                consumer_timeout_ms=5 * _POLL_MS,
            )
            try:
                await consumer.start()
                consumer.assign(list(self._positions))
                for where, offset in self._positions.items():
                    consumer.seek(where, offset)
                self._consumer = consumer
                await self._read(consumer)
            except KafkaError as error:
                logger.debug("Connecting to Kafka again after %r", error)
            finally:
                self._consumer = None
                await close(consumer.stop())
            await asyncio.sleep(0.5)

    async def _read(self, consumer: AIOKafkaConsumer) -> None:
        began = time.monotonic()
        while time.monotonic() - max(began, self._all_heard_at) < _RECONNECT_SECONDS:
            fetched = await consumer.getmany(timeout_ms=_POLL_MS)
            for where, records in fetched.items():
                self._on_records(records)
                self._positions[where] = records[-1].offset + 1
            for where in self._positions:
                polled_at = consumer.last_poll_timestamp(where)
                if where in fetched or polled_at not in (None, self._polled_at.get(where)):
                    self._heard_at[where], self._polled_at[where] = time.monotonic(), polled_at
            self._all_heard_at = min(self._heard_at.values())
