"""One sender's connection to the log on Kafka: appends commands, and follows its answers and the directory."""

import asyncio
import logging
import math
from collections.abc import Sequence
from typing import Final

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from runbreaker.log.directory import Directory
from runbreaker.log.interface import LogUnavailableError, OnAnswers
from runbreaker.log.kafka.appender import Appender
from runbreaker.log.kafka.connection import REQUEST_SECONDS, client_options, close
from runbreaker.log.kafka.follower import Follower
from runbreaker.log.kafka.layout import Topics, require_layout
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.codec import ANSWERS, DIRECTORY, MalformedError, NewerSchemaError
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.directory import LevelEntry
from runbreaker.schemas.errors import SetupError

_FIRST_READ_SECONDS: Final = 120

logger = logging.getLogger(__name__)


class KafkaLog:
    def __init__(self, settings: KafkaSettings) -> None:
        self.partitions = 0
        self.directory = Directory()
        self._settings = settings
        self._options = client_options(settings)
        self._topics = Topics(settings.topic_prefix)
        self._appender = Appender(self._options, self._topics.commands)
        self._followers: list[Follower] = []
        # A broker answers each connection in order, so on a follower's a request would wait behind a long poll.
        self._offsets: AIOKafkaConsumer | None = None
        self._refreshing = asyncio.Lock()
        self._next_refresh: asyncio.Task[None] | None = None
        self._fault: BaseException | None = None

    async def start(self, sender: str, reply_to: int, on_answers: OnAnswers) -> None:
        layout = await require_layout(self._settings)
        self.partitions, self._sender, self._on_answers = layout.partitions, sender.encode(), on_answers
        self._rows = [TopicPartition(self._topics.directory, number) for number in range(layout.partitions)]
        # The log has that adoption ahead of all that we write, though no worker may have applied it yet.
        self.directory.levels |= {n: LevelEntry(n, layout.level, 0) for n in range(layout.partitions)}
        replies = TopicPartition(self._topics.replies, reply_to % layout.reply_partitions)
        try:
            self._followers.append(Follower(self._options, await self._ends([replies]), self._take_answers))
            self._directory = Follower(self._options, dict.fromkeys(self._rows, 0), self._take_rows)
            self._followers.append(self._directory)
            for follower in self._followers:
                follower.task.add_done_callback(self._on_follower_ended)
            async with asyncio.timeout(_FIRST_READ_SECONDS):
                await self._directory.reach(await self._ends(self._rows))
        except (KafkaError, TimeoutError, MalformedError, NewerSchemaError) as error:
            await self.stop()
            raise SetupError(f"Could not read the directory from Kafka: {error!r}") from None

    async def append(self, partition: int, record: Commands) -> None:
        """Works even once this process can no longer read, so that its settlements still reach the ledger."""
        await self._appender.append(partition, record, self.directory.level(partition))

    async def refresh_directory(self) -> None:
        # A read under way may have begun too early for this caller, so callers share the one that is yet to begin.
        if self._fault is not None:
            raise LogUnavailableError(f"this process can no longer read the log: {self._fault}")
        if self._next_refresh is None:
            self._next_refresh = asyncio.create_task(self._refresh())
            self._next_refresh.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(self._next_refresh)

    def silent_for(self) -> float:
        return math.inf if self._fault else max((each.silent_for() for each in self._followers), default=0.0)

    async def stop(self) -> None:
        if self._next_refresh is not None:
            self._next_refresh.cancel()
        await asyncio.gather(self._appender.stop(), self._drop_offsets(), *(each.stop() for each in self._followers))

    async def _refresh(self) -> None:
        async with self._refreshing:
            self._next_refresh = None
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    await self._directory.reach(await self._ends(self._rows))
            except (KafkaError, TimeoutError, MalformedError, NewerSchemaError) as error:
                await self._drop_offsets()
                raise LogUnavailableError(f"the directory could not be read: {error!r}") from None

    async def _ends(self, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
        if self._offsets is None:
            self._offsets = AIOKafkaConsumer(**self._options, isolation_level="read_committed", retry_backoff_ms=20)
            await self._offsets.start()
        return dict(await self._offsets.end_offsets(partitions))

    async def _drop_offsets(self) -> None:
        offsets, self._offsets = self._offsets, None
        if offsets is not None:
            await close(offsets.stop())

    def _take_answers(self, records: Sequence[ConsumerRecord]) -> None:
        for record in records:
            if record.key == self._sender:
                try:
                    answers = ANSWERS.decode(record.value or b"")
                except MalformedError as error:
                    logger.error("Skipped offset %d of %s: %s", record.offset, record.topic, error)
                else:
                    self._on_answers(answers.partition, answers.answers)

    def _take_rows(self, records: Sequence[ConsumerRecord]) -> None:
        for record in records:
            try:
                entry = None if record.value is None else DIRECTORY.decode(record.value).entry
                self.directory.apply(record.key.decode(), entry)
            except ValueError as error:  # the ledger writes no such row, so skipping it loses nothing of the ledger's
                logger.error("Skipped offset %d of %s: %s", record.offset, record.topic, error)

    def _on_follower_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._fault = task.exception()
            logger.critical("This process can no longer read the log, and refuses what needs it: %r", self._fault)
            for follower in self._followers:  # an answer must not admit a call by a directory that has stopped
                follower.task.cancel()
