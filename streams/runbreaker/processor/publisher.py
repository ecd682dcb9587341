"""Publishes the ledger's decisions, outside any transaction: answers and trips at once, events a moment later."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, TypeVar

from runbreaker.ledger.machine import Output
from runbreaker.log.kafka.layout import Layout, Topics
from runbreaker.processor import metrics
from runbreaker.processor.ordered_producer import OrderedProducer, Record
from runbreaker.schemas.answers import Answer, Answers
from runbreaker.schemas.codec import ANSWERS, EVENTS, TRIPS
from runbreaker.schemas.events import Events, Receipt, RunRow
from runbreaker.schemas.trips import budget_line, cloudevent_attributes, trip_of

T = TypeVar("T")

SPLIT_BYTES: Final = 512 << 10
_SPLIT_ITEMS: Final = 500
# A record costs the worker, the broker and the console far more than a receipt in it does.
_EVENTS_LINGER: Final = 0.05
_EVENTS_RECEIPTS: Final = 100  # more would take long enough to encode to delay an answer
_ANSWER_MS: Final = 3000  # then the connection counts as dead, and the answer goes again while its call still waits
_MAX_UNSENT: Final = 2000
_RECORD_OVERHEAD: Final = 1024

logger = logging.getLogger(__name__)


def split(items: Sequence[T], encode: Callable[[Sequence[T]], bytes]) -> Iterator[bytes]:
    """The items in order, in records of at most SPLIT_BYTES, unless one item alone is larger."""
    if len(items) <= _SPLIT_ITEMS:
        record = encode(items)
        if len(record) <= SPLIT_BYTES or len(items) == 1:
            yield record
            return
    half = len(items) // 2
    yield from split(items[:half], encode)
    yield from split(items[half:], encode)


def _encode_answers(partition: int, level: int, answers: Sequence[Answer]) -> bytes:
    return ANSWERS.encode(Answers(partition, list(answers)), level)


def _encode_events(level: int, items: Sequence[Receipt | RunRow]) -> bytes:
    receipts = [item for item in items if isinstance(item, Receipt)]
    return EVENTS.encode(Events(receipts, [item for item in items if isinstance(item, RunRow)]), level)


@dataclass(slots=True)
class _Held:
    """Events that wait to share a record. One that spans an adoption has the later level, which can say them all."""

    level: int = 1
    receipts: list[Receipt] = field(default_factory=list)
    runs: dict[tuple[str, str], RunRow] = field(default_factory=dict)


class Publisher:
    def __init__(
        self, options: dict[str, Any], topics: Topics, layout: Layout, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._topics = topics
        self._reply_partitions = layout.reply_partitions
        self._most_bytes = layout.record_bytes - _RECORD_OVERHEAD
        self._on_failure = on_failure
        # A producer has one request under way for each broker, and an answer should never queue behind events.
        self._answers = OrderedProducer(options | {"request_timeout_ms": _ANSWER_MS}, on_failure)
        self._events = OrderedProducer(options, on_failure)
        self._held: defaultdict[int, _Held] = defaultdict(_Held)
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def congested(self) -> bool:
        return len(self._answers) + len(self._events) > _MAX_UNSENT

    async def start(self) -> None:
        await asyncio.gather(self._answers.start(), self._events.start())

    def answer(self, partition: int, level: int, sender: str, reply_to: int, answers: Sequence[Answer]) -> None:
        for value in split(answers, partial(_encode_answers, partition, level)):
            if len(value) > self._most_bytes:  # Kafka's refusal would stop this worker, and each one after it
                logger.error("An answer of %d bytes is more than this Kafka takes, and was dropped.", len(value))
                continue
            self._answers.put(Record(self._topics.replies, value, sender.encode(), reply_to % self._reply_partitions))

    def publish(self, partition: int, level: int, output: Output) -> None:
        """Publish an output, except for the answers to the record's own sender, which `answer` takes."""
        for (sender, reply_to), answers in output.others.items():
            self.answer(partition, level, sender, reply_to, answers)
        if not output.receipts and not output.runs:
            return
        held = self._held[partition]
        held.level = max(held.level, level)
        held.receipts += output.receipts
        for run in output.runs:
            held.runs[run.org_id, run.id] = run
        for receipt in output.receipts:
            if receipt.event:
                self._announce(partition, receipt)
        if len(held.receipts) >= _EVENTS_RECEIPTS:
            self._release_in(0.001)  # just long enough for the answers to leave first
        elif self._timer is None:
            self._release_in(_EVENTS_LINGER)

    async def flush(self) -> None:
        """Returns only if Kafka has every decision made so far."""
        self._release()
        await self._answers.flush()
        await self._events.flush()

    async def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        await asyncio.gather(self._answers.stop(), self._events.stop())

    def _announce(self, partition: int, receipt: Receipt) -> None:
        trip = trip_of(receipt)
        headers = [(f"ce_{name}", value.encode()) for name, value in cloudevent_attributes(trip).items()]
        headers.append(("content-type", b"application/avro"))
        self._events.put(Record(self._topics.trips, TRIPS.encode(trip), trip.org_id.encode(), partition, headers))
        metrics.TRIPS.labels(trip.type).inc()
        if receipt.kind == "tripped":
            logger.warning("%s", budget_line(receipt))

    def _release_in(self, seconds: float) -> None:
        if self._timer is not None:
            if self._timer.when() <= self._loop.time() + seconds:
                return
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._release_or_fail)

    def _release_or_fail(self) -> None:
        try:
            self._release()
        except Exception as error:
            self._on_failure(error)

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for partition, held in self._held.items():
            items: list[Receipt | RunRow] = [*held.receipts, *held.runs.values()]
            for value in split(items, partial(_encode_events, held.level)):
                self._events.put(Record(self._topics.events, value, None, partition))
        self._held.clear()
