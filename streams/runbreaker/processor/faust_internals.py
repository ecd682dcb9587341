"""Everything that reaches into Faust's private parts. tests/kafka/test_faust_internals.py fails if they move.

Faust keeps the group, the assignment, the agent, the timer and the RocksDB tables. Three things are replaced:

- Its recovery, which reads uncommitted records and fences nobody. The changelogs are not even subscribed to.
- Its offsets. None is committed: each partition stays paused until `Commands.read_from` says where its ledger stands.
- Its consumer thread, which costs two hand-offs a record, and keeps a worker with a stuck loop in the group.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, cast

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, NoOffsetForPartitionError
from faust.app.base import BootStrategy
from faust.stores.rocksdb import Store
from faust.tables import Collection
from faust.tables.manager import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from mode import CrashingSupervisor
from mode.utils.futures import maybe_async
from rocksdict import Rdict

OFFSET_KEY: Final = Store.offset_key


class _SameLoop(driver.AIOKafkaConsumerThread):
    """Faust's consumer thread, without the thread."""

    async def start(self) -> None:
        self._consumer = AIOKafkaConsumer(
            **cast(App, self.app).consumer_options,
            group_id=self.app.conf.id,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            auto_offset_reset="none",
        )
        await self._consumer.start()

    async def maybe_start(self) -> bool:
        await self.start()
        return True

    async def stop(self) -> None:
        if self._consumer is not None:
            await self._consumer.stop()

    async def call_thread(self, fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await maybe_async(fun(*args, **kwargs))

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        await self.consumer.on_partitions_revoked(revoked)

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        consumer = self._ensure_consumer()
        for where in consumer.assignment():
            consumer.seek(where, 0)  # any position will do: without one, aiokafka would look for a committed offset
            consumer.pause(where)
        await self.consumer.on_partitions_assigned(assigned, generation_id)
        self.app.on_rebalance_end()


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _SameLoop:
        return _SameLoop(self, loop=self.loop, thread_loop=self.loop, beacon=self.beacon)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust's check for a stalled stream goes by committed offsets. The watchdog does this job."""

    async def _drain_messages(self, fetcher: Any) -> None:
        """Faust's own version makes three tasks for each record, and sleeps a second when it has no partition."""
        try:
            await self._hand_to_agent(self._thread._ensure_consumer())
        except asyncio.CancelledError:
            if not fetcher.should_stop:  # Faust takes any cancellation during a rebalance for a crash
                raise
        except KafkaError as error:
            cast(App, self.app).on_kafka_error(error)

    async def _hand_to_agent(self, consumer: AIOKafkaConsumer) -> None:
        while True:
            if not self.flow_active:
                await self.can_resume_flow.wait()
            try:
                fetched = await consumer.getmany(timeout_ms=1000)
            except NoOffsetForPartitionError:  # aiokafka looked before the partition was paused
                continue
            messages = [self._to_message(where, record) for where, records in fetched.items() for record in records]
            for message in messages:
                if not self.flow_active or message.generation_id != self.app.consumer_generation_id:
                    break
                await self.callback(message)


class _Transport(driver.Transport):
    Consumer = _Consumer


class _Tables(TableManager):
    async def on_start(self) -> None:
        self._tables_finalized.set()
        for table in self.values():
            await table.maybe_start()
        self._tables_registered.set()
        await cast(App, self.app)._fetcher.maybe_start()  # now, since a fetch is what reports a refusal to join

    def on_partitions_revoked(self, revoked: set[TP]) -> None:
        """Faust's recovery has nothing buffered."""

    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], newly_assigned: set[TP], generation_id: int = 0
    ) -> None:
        self.app.flow_control.resume()
        self.app.consumer.resume_flow()


class _Boot(BootStrategy):
    enable_kafka_producer = False
    enable_sensors = False


class App(faust.App):
    """`consumer_options` go to the group's consumer, the only Kafka client that Faust starts.

    An error that it cannot retry ends the flow of commands, and goes to `on_kafka_error`.
    """

    BootStrategy = _Boot

    def __init__(
        self,
        group: str,
        folder: Path,
        consumer_options: dict[str, Any],
        on_kafka_error: Callable[[BaseException], None],
    ) -> None:
        for name in ("faust", "mode", __name__):  # each service logs its every step, under its class's module
            logging.getLogger(name).setLevel(logging.WARNING)
        self.consumer_options = consumer_options
        self.on_kafka_error = on_kafka_error
        super().__init__(
            group,
            loop=asyncio.get_running_loop(),
            env={},  # or variables such as BROKER_URL, meant for something else, would override what follows
            broker=[f"kafka://{server}" for server in consumer_options["bootstrap_servers"].split(",")],
            store="rocksdb://",
            datadir=str(folder).replace("{", "{{").replace("}", "}}"),  # Faust takes it as a template
            TableManager=_Tables,
            agent_supervisor=CrashingSupervisor,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_wait_empty=False,
            web_enabled=False,
        )

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker_consumer, self)


class Commands:
    """The group's consumer on the command topic."""

    def __init__(self, app: App, topic: str) -> None:
        self._app = app
        self._topic = topic

    def read_from(self, partition: int, offset: int) -> None:
        """Does nothing if the partition is no longer assigned."""
        if (where := self._assigned(partition)) is not None:
            self._consumer.seek(where, offset)
            self._consumer.resume(where)

    def end(self, partition: int) -> int | None:
        """The partition's end as of the last fetch."""
        where = self._assigned(partition)
        return None if where is None else cast(int | None, self._consumer.highwater(where))

    async def leave(self) -> None:
        """Leave the group at once. Faust would do so last, after stopping everything else."""
        await self._app._fetcher.stop()
        await cast(_Consumer, self._app.consumer)._thread.stop()

    @property
    def _consumer(self) -> AIOKafkaConsumer:
        return cast(_Consumer, self._app.consumer)._thread._ensure_consumer()

    def _assigned(self, partition: int) -> TopicPartition | None:
        where = TopicPartition(self._topic, partition)
        return where if where in self._consumer.assignment() else None


def open_database(table: Collection, partition: int) -> Rdict:
    """The table's RocksDB for one partition. Writing through the table itself would also write to the changelog."""
    return cast(Rdict, cast(Store, table.data)._db_for_partition(partition))


def close_database(table: Collection, partition: int) -> None:
    database = cast(Store, table.data)._dbs.pop(partition, None)
    if database is not None:
        database.close()


def delete_database(table: Collection, partition: int) -> None:
    close_database(table, partition)
    path = cast(Store, table.data).partition_path(partition)
    if path.exists():
        shutil.rmtree(path)
