"""A producer that takes records without an await, keeps their order, and can tell when Kafka has them all."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from aiokafka import AIOKafkaProducer

from runbreaker.log.kafka.connection import MAX_RECORD_BYTES, close

_BATCH_BYTES: Final = 512 << 10


class Record(NamedTuple):
    topic: str
    value: bytes
    key: bytes | None
    partition: int
    headers: list[tuple[str, bytes]] | None = None


class OrderedProducer:
    """Retries for as long as Kafka may come back. A record that it gives up on is reported to `on_failure`."""

    def __init__(self, options: dict[str, Any], on_failure: Callable[[BaseException], None]) -> None:
        self._producer = AIOKafkaProducer(
            **options, enable_idempotence=True, max_batch_size=_BATCH_BYTES, max_request_size=MAX_RECORD_BYTES
        )
        self._on_failure = on_failure
        self._queue: deque[Record | asyncio.Future[None]] = deque()
        self._waiting = asyncio.Event()
        self._unacknowledged: set[asyncio.Future[Any]] = set()
        self._failure: BaseException | None = None
        self._task: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._queue) + len(self._unacknowledged)

    async def start(self) -> None:
        await self._producer.start()
        self._task = asyncio.create_task(self._send())
        self._task.add_done_callback(self._settled)

    def put(self, record: Record) -> None:
        self._queue.append(record)
        self._waiting.set()

    async def flush(self) -> None:
        """Returns only if Kafka has every record that was put before."""
        if self._queue and self._task is not None:
            reached = asyncio.get_running_loop().create_future()
            self._queue.append(reached)
            await asyncio.wait([reached, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._unacknowledged:
            await asyncio.wait(self._unacknowledged)
        if self._failure is not None:
            raise self._failure

    async def stop(self) -> None:
        if self._task is not None:
            self._task.remove_done_callback(self._settled)
            self._task.cancel()
        await close(self._producer.stop())

    async def _send(self) -> None:
        while self._failure is None:
            if not self._queue:
                self._waiting.clear()
                await self._waiting.wait()
            item = self._queue[0]  # stays in the queue while `send` waits for room, where `flush` can see it
            if isinstance(item, Record):
                sent = await self._producer.send(item.topic, item.value, item.key, item.partition, None, item.headers)
                self._unacknowledged.add(sent)
                sent.add_done_callback(self._settled)
            else:
                item.set_result(None)
            self._queue.popleft()

    def _settled(self, done: asyncio.Future[Any]) -> None:
        self._unacknowledged.discard(done)
        error = asyncio.CancelledError() if done.cancelled() else done.exception()
        if error is not None and self._failure is None:
            self._failure = error
            self._on_failure(error)
