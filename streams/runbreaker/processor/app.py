"""The Faust app: the ledger's tables, the agent that applies commands, and which partitions this worker owns."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, cast

from faust.tables import Collection
from faust.types import StreamT

from runbreaker.log.kafka.appender import Appender
from runbreaker.log.kafka.connection import client_options, close
from runbreaker.log.kafka.layout import Layout, Topics
from runbreaker.log.kafka.marks import MEMBER_ID
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.processor import metrics
from runbreaker.processor.faust_internals import App, Commands
from runbreaker.processor.partition import Partition, Shared
from runbreaker.processor.publisher import Publisher
from runbreaker.processor.settings import LedgerSettings
from runbreaker.processor.watchdog import Watchdog
from runbreaker.schemas.errors import NewerSchemaError, SetupError

_UPKEEP_SECONDS: Final = 0.1
_REST_SECONDS: Final = 3.0
_RETRY_SECONDS: Final = 30
_COLLECT_AFTER_SECONDS: Final = 10
_HEARTBEAT_MS: Final = 250  # also how soon a worker hears that another has left
_FETCH_WAIT_MS: Final = 100  # a partition just taken over joins the next fetch, not the one under way
_REBALANCE: Final = "a rebalance"

logger = logging.getLogger(__name__)


class Processor:
    """After `fail` has been called, nothing more is applied or checkpointed."""

    def __init__(
        self,
        kafka: KafkaSettings,
        settings: LedgerSettings,
        layout: Layout,
        folder: Path,
        watchdog: Watchdog,
        fail: Callable[[BaseException], None],
    ) -> None:
        options, topics, group = client_options(kafka), Topics(kafka.topic_prefix), f"{kafka.topic_prefix}.ledger"
        self.app = app = App(group, folder, options | _group_options(settings), self._fail)
        storage = {
            "block_cache_size": settings.table_cache_mb << 20,
            "write_buffer_size": 2 << 20,
            "target_file_size_base": 8 << 20,  # a compaction keeps its file's index and filter in memory
            "bloom_filter_size": 10,  # most look-ups are for a run that is new
        }
        tables = {
            name: cast(
                Collection,
                app.Table(
                    name,
                    key_type=bytes,
                    value_type=bytes,
                    partitions=layout.partitions,
                    changelog_topic=app.topic(changelog),
                    options=storage,
                ),
            )
            for name, changelog in topics.changelogs.items()
        }
        commands = app.topic(topics.commands, key_serializer="raw", value_serializer="raw", acks=False)
        app.agent(commands, name="apply")(self._apply)
        app.timer(_UPKEEP_SECONDS, traced=False, name="upkeep")(self._upkeep)
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)
        self._shared = Shared(
            group=group,
            options=options,
            topics=topics,
            layout=layout,
            tables=tables,
            commands=Commands(app, topics.commands),
            publisher=Publisher(options, topics, layout, self._fail),
            appender=Appender(options, topics.commands),
            watchdog=watchdog,
            fail=self._fail,
        )
        self._report = fail
        self._owned: dict[int, Partition] = {}
        self._closing: dict[int, asyncio.Task[None]] = {}
        self._stopped: dict[int, float] = {}  # the partitions whose ledger raised, and when
        self._generation: int | None = None
        self._assigned = False
        self._ending = False
        for number in range(layout.partitions):
            metrics.FAILURES.labels(number)  # Prometheus sees no increase in a series that first appears at 1
        metrics.PARTITIONS_EXPECTED.set(layout.partitions)
        metrics.PARTITIONS.set_function(lambda: sum(each.serving for each in self._owned.values()))
        metrics.RECOVERING.set_function(lambda: not self.ready())

    def ready(self) -> bool:
        return self._assigned and not self._ending and all(each.serving for each in self._owned.values())

    def saved(self) -> dict[int, int]:
        """By owned partition, the offset up to which its commands are checkpointed."""
        return {number: partition.saved for number, partition in self._owned.items()}

    async def run(self) -> None:
        """Until Faust crashes, which goes to `fail`, or is stopped."""
        self._shared.watchdog.progress(_REBALANCE)
        try:
            await self._shared.publisher.start()
            await self.app.start()
            await self.app.wait_until_stopped()
        except Exception as error:
            self._fail(error)
        if not self._ending:
            self._fail(self.app.crash_reason or RuntimeError("Faust stopped by itself"))

    async def hand_over(self) -> None:
        """Checkpoint what is still owned, and leave the group so that the others take over at once."""
        self._ending = True
        await self._rest()
        self._drop(*self._owned)
        await close(self._shared.publisher.flush())
        await close(self._shared.commands.leave())

    async def stop(self) -> None:
        await asyncio.gather(self._shared.publisher.stop(), self._shared.appender.stop(), *self._closing.values())
        await self.app.stop()

    async def _apply(self, stream: StreamT[bytes]) -> None:
        publisher = self._shared.publisher
        async for event in stream.events():
            message = event.message
            partition = self._owned.get(message.partition)
            if partition is None:
                continue
            try:
                partition.apply(message.offset, message.value or b"", round(message.timestamp * 1000))
            except (SetupError, NewerSchemaError) as error:
                error.add_note(f"While applying offset {message.offset} of partition {message.partition}.")
                self._fail(error)
            except Exception:
                self._set_aside(partition.number, message.offset)
            metrics.DELAY_SECONDS.observe(max(0, time.time() - message.timestamp))
            if publisher.congested:
                try:
                    await publisher.flush()
                except Exception as error:
                    self._fail(error)

    def _set_aside(self, number: int, offset: int) -> None:
        """The record would raise on any worker, so exiting would only stop the other partitions too."""
        logger.critical(
            "Partition %d has stopped at offset %d, and its organizations get 503. Trying again in %d s.",
            number,
            offset,
            _RETRY_SECONDS,
            exc_info=True,
        )
        metrics.FAILURES.labels(number).inc()
        self._drop(number)
        self._stopped[number] = time.monotonic()

    async def _upkeep(self, _: App) -> None:
        self._shared.watchdog.progress("the event loop")
        for partition in self._owned.values():
            partition.upkeep()
        for number, since in list(self._stopped.items()):
            if self._assigned and not self._ending and time.monotonic() - since >= _RETRY_SECONDS:
                del self._stopped[number]
                gc.collect()  # frees the ledger that raised
                self._take_over(number)

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        self._assigned = False
        self._shared.watchdog.progress(_REBALANCE)
        await self._rest()

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        """A ledger is kept only across one generation, in which no other worker can have owned its partition."""
        if self._ending:
            return
        numbers = {each.partition for each in self.app.consumer.assignment()}
        generation = self.app.consumer_generation_id
        unbroken = self._generation == generation - 1
        self._generation = generation
        kept = {number for number in numbers & self._owned.keys() if unbroken and self._owned[number].resume()}
        if lost := self._owned.keys() - kept:
            self._drop(*lost)
            # A ledger has reference cycles, and a steady worker may not see a full collection for days.
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, gc.collect)
        for number in sorted(numbers - self._owned.keys()):
            self._take_over(number)
        self._stopped.clear()
        self._assigned = True
        self._shared.watchdog.done(_REBALANCE)
        metrics.REBALANCES.inc()
        logger.info("Assigned partitions %s of %d", sorted(numbers), self._shared.layout.partitions)

    async def _rest(self) -> None:
        """A partition whose checkpoint does not end in time is dropped: its next owner sorts that out."""
        resting = {asyncio.create_task(each.rest()): each for each in self._owned.values()}
        if resting:
            await asyncio.wait(resting, timeout=_REST_SECONDS)
        for task, partition in resting.items():
            if not task.done():
                task.cancel()
                if self._owned.get(partition.number) is partition:
                    self._drop(partition.number)
            elif (error := task.exception()) is not None:
                self._fail(error)

    def _take_over(self, number: int) -> None:
        self._owned[number] = Partition(number, self._shared, self._closing.pop(number, None))

    def _drop(self, *numbers: int) -> None:
        for number in numbers:
            self._closing[number] = self._owned.pop(number).close()

    def _fail(self, error: BaseException) -> None:
        self._ending = True
        self._drop(*self._owned)
        self._report(error)


def _group_options(settings: LedgerSettings) -> dict[str, object]:
    session_ms = round(settings.session_timeout_seconds * 1000)
    rebalance_ms = session_ms + round(_REST_SECONDS * 1000)
    return {
        "client_id": MEMBER_ID,
        "session_timeout_ms": session_ms,
        "heartbeat_interval_ms": _HEARTBEAT_MS,
        "rebalance_timeout_ms": rebalance_ms,
        "request_timeout_ms": rebalance_ms + 3000,
        "fetch_max_wait_ms": _FETCH_WAIT_MS,
    }
