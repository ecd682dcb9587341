"""One partition's checkpoints in Kafka: written in transactions by its one owner, and read back at a take-over."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from runbreaker.log.kafka.connection import MAX_RECORD_BYTES, close
from runbreaker.log.kafka.layout import Topics
from runbreaker.processor.tables import LocalTables, Row

_BATCH_BYTES: Final = 256 << 10
_SLICE_ROWS: Final = 500  # between two chances for commands to be applied
_RESTORE_ROWS: Final = 5000
# The next owner aborts a dead one's transaction at once, so a long timeout only lets one outlast a Kafka outage.
_TRANSACTION_MS: Final = 600_000


class Changelog:
    def __init__(self, options: dict[str, Any], topics: Topics, partition: int, transactional_id: str) -> None:
        self._options = options | {"retry_backoff_ms": 20}
        self._topics = topics
        self._partition = partition
        self._writer = AIOKafkaProducer(
            **self._options,
            transactional_id=transactional_id,
            transaction_timeout_ms=_TRANSACTION_MS,
            max_batch_size=_BATCH_BYTES,
            max_request_size=MAX_RECORD_BYTES,
        )

    async def fence(self) -> None:
        """After this, no earlier owner can commit, and whatever it had begun is either whole or aborted."""
        await self._writer.start()

    async def restore(self, tables: LocalTables, on_progress: Callable[[], None]) -> range:
        """Bring the local tables up to the last checkpoint. Returns the offsets that the command log holds."""
        names = {TopicPartition(topic, self._partition): table for table, topic in self._topics.changelogs.items()}
        commands = TopicPartition(self._topics.commands, self._partition)
        reader = AIOKafkaConsumer(
            **self._options, isolation_level="read_committed", auto_offset_reset="none", fetch_max_wait_ms=10
        )
        try:
            await reader.start()
            firsts = await reader.beginning_offsets([commands, *names])
            ends = await reader.end_offsets([commands, *names])
            starts = {where: tables.open(table, firsts[where], ends[where]) for where, table in names.items()}
            reader.assign(list(names))
            for where, start in starts.items():
                reader.seek(where, start)
            while any([await reader.position(where) < ends[where] for where in names]):
                for where, records in (await reader.getmany(timeout_ms=10, max_records=_RESTORE_ROWS)).items():
                    rows = {record.key: record.value for record in records}
                    tables.write(names[where], rows.items(), records[-1].offset + 1)
                    on_progress()
                await asyncio.sleep(0)
        finally:
            await close(reader.stop())
        return range(firsts[commands], ends[commands])

    async def commit(self, tables: LocalTables, rows: dict[str, list[Row]], directory: list[Row]) -> None:
        """All of it or none, and only then to local disk. If this raises, it is not known which."""
        await self._writer.begin_transaction()
        ends = await asyncio.gather(*(self._send(self._topics.changelogs[table], each) for table, each in rows.items()))
        if directory:
            await self._send(self._topics.directory, directory)
        await self._writer.commit_transaction()
        for (table, changed), end in zip(rows.items(), ends, strict=True):
            for start in range(0, len(changed), _SLICE_ROWS):
                last = start + _SLICE_ROWS >= len(changed)
                tables.write(table, changed[start : start + _SLICE_ROWS], end if last else None)
                await asyncio.sleep(0)
        for table in self._topics.changelogs:
            tables.mark_current(table)

    async def close(self) -> None:
        await close(self._writer.stop())

    async def _send(self, topic: str, rows: Sequence[Row]) -> int:
        """The offset after the last row, once Kafka has them all. A batch that fails does not fail the commit."""
        sent, batch = [], self._writer.create_batch()
        for count, (key, value) in enumerate(rows, 1):
            while batch.append(key=key, value=value, timestamp=None) is None:
                sent.append(await self._writer.send_batch(batch, topic, partition=self._partition))
                batch = self._writer.create_batch()
            if count % _SLICE_ROWS == 0:
                await asyncio.sleep(0)
        sent.append(await self._writer.send_batch(batch, topic, partition=self._partition))
        return int((await asyncio.gather(*sent))[-1].offset + batch.record_count())
