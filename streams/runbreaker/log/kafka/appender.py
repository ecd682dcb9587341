"""Appends records to the command log. An append ends in bounded time, and one that fails never spoils the next."""

import asyncio
from typing import Any, Final

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from runbreaker.log.clock import steady_time
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.connection import MAX_RECORD_BYTES, close
from runbreaker.log.kafka.marks import HEADERS
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import Commands

_APPEND_SECONDS: Final = 5


class Appender:
    """Its producer is not idempotent, since such a one retries without end. The ledger ignores a repeated command."""

    def __init__(self, options: dict[str, Any], topic: str) -> None:
        self._options = options | {"request_timeout_ms": _APPEND_SECONDS * 1000}
        self._topic = topic
        self._producer: AIOKafkaProducer | None = None
        self._connecting = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    async def append(self, partition: int, record: Commands, level: int) -> tuple[int, int]:
        """The record's offset, and its time in the log, in Unix milliseconds. Raises LogUnavailableError."""
        stamped = Commands(record.sender, record.reply_to, record.commands, int(steady_time() * 1000))
        producer, value = self._producer, COMMANDS.encode(stamped, level)
        try:
            async with asyncio.timeout(_APPEND_SECONDS):
                producer = producer or await self._connect()
                logged = await (await producer.send(self._topic, value, partition=partition, headers=HEADERS))
        except (KafkaError, TimeoutError) as error:
            # A new producer asks the bootstrap servers again, and carries nothing over from the outage.
            if producer is not None and producer is self._producer:
                self._producer = None
                self._discard(producer)
            raise LogUnavailableError(f"Kafka did not take the record: {error!r}") from None
        return logged.offset, logged.timestamp

    async def stop(self) -> None:
        if self._producer is not None:
            self._discard(self._producer)
            self._producer = None
        await asyncio.gather(*self._closing)

    async def _connect(self) -> AIOKafkaProducer:
        async with self._connecting:
            if self._producer is None:
                producer = AIOKafkaProducer(**self._options, acks="all", max_request_size=MAX_RECORD_BYTES)
                try:
                    await producer.start()
                except BaseException:
                    self._discard(producer)
                    raise
                self._producer = producer
            return self._producer

    def _discard(self, producer: AIOKafkaProducer) -> None:
        closing = asyncio.create_task(close(producer.stop()))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
