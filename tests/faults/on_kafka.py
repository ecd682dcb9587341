"""The faults of a cluster: two edges, two or three workers, a console, ClickHouse, and Kafka brokers of its own."""

import asyncio
import os
import signal
import threading
from contextlib import suppress

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from infra.local.kafka import SYNC_EVERY_RECORD, LocalKafka
from runbreaker.edge.settings import EdgeSettings
from runbreaker.log.kafka.layout import Topics, administer
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.codec import COMMANDS, TRIPS
from runbreaker.schemas.commands import Commands, Finish
from tests.faults.clickhouse import clickhouse
from tests.faults.disk import FileLimit, small_disk
from tests.faults.evidence import Partition
from tests.faults.judge import CHECKS, no_caller_notices
from tests.faults.stage import PAST_THE_LEASE, Stage, fault
from tests.faults.supervisor import Supervisor
from tests.support.cluster import Cluster
from tests.support.kafka_records import read_all, write
from tests.support.tools.clocks import SteppedClock
from tests.support.tools.network import Network

SESSION_SECONDS = 3  # half the default, to fit more faults into the time
_REPLY_PARTITIONS = 32
_SET_ON_TOPIC = 1
_RELAYED = ("EDGE", "WORKER", "CONSOLE")  # the first process of each role has a network of its own
_TABLES = ("receipt_log", "run_states", "receipt_marks", "receipt_marks")  # the last insert of a batch is the likeliest
_OUT_OF_BOUNDS = COMMANDS.encode(Commands("poison", 0, [Finish(org_id="no such id", key_id="k", run_id="r")]))


class OnKafka(Stage):
    partitions = 3
    brokers = 1
    idle_seconds = 0.3  # so short that long polls are dropped too

    def set_up(self, stack, variables):
        if alone := self.brokers == 1:
            self.disk = stack.enter_context(small_disk(self.folder / "kafka"))
        synced = SYNC_EVERY_RECORD if alone else {}
        self.kafka = LocalKafka(self.folder / "kafka", brokers=self.brokers, relayed=_RELAYED, properties=synced)
        self.clock = SteppedClock(self.folder, lazy=True)
        for broker in self.kafka.brokers:
            broker.environment = os.environ | self.clock.variables
        stack.callback(self.kafka.kill)
        self.kafka.start()
        cluster = self._make_cluster(stack, self.kafka.bootstrap, variables, ledgers=3)
        self.networks = {}
        relayed = cluster.edge_processes[0], cluster.ledgers[0], cluster.console_process
        for name, process in zip(_RELAYED, relayed, strict=True):
            self.networks[name] = stack.enter_context(Network(self.kafka.to_relay(name)))
            process.variables["RUNBREAKER_KAFKA"] = self.kafka.servers(name)
        self._start_cluster(stack, cluster)

    def _make_cluster(self, stack, broker, variables, **shape):
        self.clickhouse = stack.enter_context(clickhouse(self.folder))
        history = {"RUNBREAKER_CLICKHOUSE": self.clickhouse.dsn}
        own = {"RUNBREAKER_PARTITIONS": self.partitions, "RUNBREAKER_SESSION_TIMEOUT_SECONDS": SESSION_SECONDS}
        cluster = Cluster(self.folder, broker, own | history | variables, **shape)
        cluster.variables |= history
        return cluster

    def _start_cluster(self, stack, cluster):
        self.deployment = stack.enter_context(cluster)
        self.edges, self.console = cluster.edge_processes, cluster.console_process
        self.supervisor = stack.enter_context(Supervisor(cluster.processes))
        self._settings = KafkaSettings(kafka=cluster.broker, topic_prefix=cluster.prefix)
        self._topics = Topics(cluster.prefix)
        asyncio.run(self._keep_replies())

    def read_log(self, orgs):
        return asyncio.run(self._read_log())

    @fault("worker")
    def kill_worker(self, rng):
        with self.supervisor.aside(self._busy_worker(rng)) as worker:
            worker.kill()
            self.pause(rng.uniform(0, 3))

    @fault("worker")
    def kill_every_worker(self, rng):
        workers = self._workers()
        for worker in workers:
            self.supervisor.park(worker)
            worker.kill()
        self.pause(rng.uniform(0, 3))
        for worker in workers:
            self.supervisor.release(worker)

    @fault("worker")
    def wipe_worker(self, rng):
        with self.supervisor.aside(self._busy_worker(rng)) as worker:
            worker.wipe()

    @fault("worker", "kafka")
    def terminate_worker(self, rng):
        with self.supervisor.aside(self._busy_worker(rng)) as worker:
            self.terminate(worker)

    @fault("worker")
    def freeze_worker(self, rng):
        """Until the others have taken all its partitions, and have written to them for a while."""
        worker = self._busy_worker(rng)
        self.freeze(worker, lambda: self._wait_until_replaced(worker, rng))

    @fault("worker")
    def rebalance(self, rng):
        """The third worker joins, or one of three leaves."""
        if absent := [worker for worker in self.deployment.ledgers if worker not in self._workers()]:
            self.supervisor.release(absent[0])
            self.until(lambda: _owned(absent[0]), "that a new worker gets a partition")
        else:
            worker = self._busy_worker(rng)
            self.supervisor.park(worker)
            # A fault of Kafka's may refuse its last checkpoint, or have it starting again, with no handler yet.
            self.terminate(worker, (0, 1, -signal.SIGTERM))

    @fault("worker", "kafka")
    def roll_workers(self, rng):
        for worker in self._workers():
            with self.supervisor.aside(worker):
                self.terminate(worker)
            self.until(worker.ready, "that a restarted worker is ready")

    @fault("worker")
    def cut_off_worker(self, rng):
        """It goes on running, and what it had sent arrives after the others have taken over."""
        self.supervisor.release(worker := self.deployment.ledgers[0])
        self.until(worker.ready, "that the worker is ready")
        self.networks["WORKER"].cut = True
        self._wait_until_replaced(worker, rng)
        self.networks["WORKER"].cut = False

    @fault("worker", "kafka")
    def full_disk_under_worker(self, rng):
        with self.supervisor.aside(self._busy_worker(rng)) as worker:
            FileLimit().fill(worker.pid)
            self.until(lambda: not worker.running or not _owned(worker), "that a worker with a full disk gives up")
            worker.kill()

    @fault("edge")
    def cut_off_edge(self, rng):
        self._cut("EDGE", rng.uniform(3, 8))

    @fault("history")
    def cut_off_console(self, rng):
        self._cut("CONSOLE", rng.uniform(3, 12))

    @fault("delay")
    def slow_network(self, rng):
        for network in self.networks.values():
            network.delay = rng.uniform(0.02, 0.1)
        self.pause(rng.uniform(3, 6))
        for network in self.networks.values():
            network.delay = 0

    @fault("delay")
    def drop_idle_connections(self, rng):
        for network in self.networks.values():
            network.drop_idle(self.idle_seconds)

    @fault("kafka")
    def step_kafkas_clock(self, rng):
        self.clock.set_ahead(rng.choice((8, -8)) * 3600)
        self.pause(rng.uniform(2, 5))
        self.clock.set_ahead(0)

    @fault("edge")
    def kill_edge(self, rng):
        with self.supervisor.aside(rng.choice(self.edges)) as edge:
            self.kill(edge)
            self.pause(rng.uniform(0, 2))

    @fault("edge", "kafka")
    def terminate_edge(self, rng):
        with self.supervisor.aside(rng.choice(self.edges)) as edge:
            self.terminate(edge)

    @fault("edge")
    def freeze_edge(self, rng):
        self.freeze(rng.choice(self.edges), lambda: self.pause(rng.uniform(2.5, 6)))

    @fault("edge")
    def freeze_edge_past_its_lease(self, rng):
        self.freeze(rng.choice(self.edges), lambda: self.pause(PAST_THE_LEASE))

    @fault("history")
    def kill_console(self, rng):
        with self.supervisor.aside(self.console):
            self.console.kill()

    @fault("history", "kafka")
    def terminate_console(self, rng):
        with self.supervisor.aside(self.console):
            self.terminate(self.console)

    @fault("history")
    def kill_between_insert_and_commit(self, rng):
        killed = threading.Event()

        def kill():
            self.supervisor.park(self.console)
            self.console.kill()
            killed.set()

        self.clickhouse.after_insert(rng.choice(_TABLES), kill)
        self.until(killed.is_set, "that the console inserts")
        self.supervisor.release(self.console)

    @fault("history")
    def lose_an_inserts_answer(self, rng):
        lost = threading.Event()
        self.clickhouse.after_insert(rng.choice(_TABLES), lost.set)
        self.until(lost.is_set, "that the console inserts")

    @fault("history")
    def clickhouse_away(self, rng):
        self.clickhouse.away = True
        self.until(lambda: self.console.metric("history_up") == 0, "that the console misses ClickHouse")
        self.pause(rng.uniform(0, 3))
        self.clickhouse.away = False

    @fault("poison")
    def poison(self, rng):
        value = rng.choice([b"", b"{}", rng.randbytes(2000), _OUT_OF_BOUNDS[:10] + b"\xff" * 20, _OUT_OF_BOUNDS])
        partition = rng.randrange(self.partitions)

        def written():
            with suppress(KafkaError, TimeoutError):
                writing = write(self._settings, self._topics.commands, value, partition)
                return asyncio.run(asyncio.wait_for(writing, 10)) + 1
            return self.pause(1)

        self.until(written, "that Kafka takes a record")

    @fault("kafka")
    def restart_kafka(self, rng):
        self.kafka.stop()
        self.kafka.start()

    @fault("kafka")
    def kill_kafka(self, rng):
        self._without_kafka(rng.uniform(0, 3))

    @fault("kafka")
    def full_disk_under_kafka(self, rng):
        [broker] = self.kafka.brokers
        self.until(lambda: self.disk.fill(broker.process.pid) or not broker.running, "that Kafka gives up")
        self.disk.free(broker.process.pid)
        self.kafka.start()

    @fault("kafka", "edge")
    def power_cut(self, rng):
        """The broker's machine, with an edge on it that can therefore send nothing again."""
        with self.supervisor.aside(rng.choice(self.edges)) as edge:
            self.kill(edge)
            self.kafka.kill()
            self.disk.cut_power()
            self.kafka.start()

    @fault("kafka", "edge", "worker", "history", "poison")  # alone, so that the same processes must ride it out
    def kafka_away_for_a_minute(self, rng):
        self._without_kafka(60)

    def _cut(self, name, seconds):
        self.networks[name].cut = True
        self.pause(seconds)
        self.networks[name].cut = False

    def _wait_until_replaced(self, worker, rng):
        others = [each for each in self._workers() if each is not worker]
        self.until(lambda: sum(map(_owned, others)) == self.partitions, "that a silent worker is replaced")
        self.pause(rng.uniform(1, 2))

    def _without_kafka(self, seconds):
        self.kafka.kill()
        self.pause(seconds)
        self.kafka.start()

    def _workers(self):
        return [worker for worker in self.deployment.ledgers if worker not in self.supervisor.parked]

    def _busy_worker(self, rng):
        workers = self._workers()
        rng.shuffle(workers)
        return next(filter(_owned, workers), workers[0])

    async def _keep_replies(self):
        """They would age out in ten minutes, and the judge reads them all."""
        topic = ConfigResourceType.TOPIC, self._topics.replies
        async with administer(self._settings) as admin:
            [described] = await admin.describe_configs([ConfigResource(*topic)])
            own = {name: value for name, value, _, source, *_ in described.resources[0][4] if source == _SET_ON_TOPIC}
            [altered] = await admin.alter_configs([ConfigResource(*topic, own | {"retention.ms": "-1"})])
        assert not altered.resources[0][0], altered

    async def _read_log(self):
        """The commands last, since ticks and heartbeats go on and each has its reply."""

        async def read(topic, partitions):
            return await asyncio.gather(*(read_all(self._settings, topic, each) for each in range(partitions)))

        topics = self._topics
        replies = [
            (r.timestamp, r.key, r.value) for each in await read(topics.replies, _REPLY_PARTITIONS) for r in each
        ]
        trips = [TRIPS.decode(record.value) for each in await read(topics.trips, self.partitions) for record in each]
        events, commands = await read(topics.events, self.partitions), await read(topics.commands, self.partitions)
        partitions = [
            Partition([(record.timestamp, record.value) for record in logged], [record.value for record in decided])
            for logged, decided in zip(commands, events, strict=True)
        ]
        return partitions, replies, [(trip.org_id, trip.seq, trip.type, trip.run_id or "") for trip in trips]


class OnThreeBrokers(OnKafka):
    brokers = 3

    @fault("kafka")
    def kill_leader(self, rng):
        """The leader of a partition of the commands. Calls must be served again before it comes back."""
        self.kafka.brokers[rng.choice(asyncio.run(self._leaders())) - 1].kill()
        self.load.wait_until_served()
        self.kafka.start()
        self.until(lambda: self.pause(1) or asyncio.run(self._all_in_sync()), "that the broker has caught up")

    async def _partitions(self):
        async with administer(self._settings) as admin:
            return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}

    async def _leaders(self):
        return [each["leader"] for each in (await self._partitions())[self._topics.commands]]

    async def _all_in_sync(self):
        return all(len(each["isr"]) == self.brokers for topic in (await self._partitions()).values() for each in topic)


class Unnoticed(OnThreeBrokers):
    """With the default wait for the ledger, no caller may notice a failover. So its faults come one at a time."""

    most_at_once = 1
    idle_seconds = 2
    max_wait = 20  # or a call that waits for another's hold would give up during a failover
    ledger_wait = EdgeSettings().ledger_wait_seconds
    checks = (*CHECKS, no_caller_notices)

    def set_up(self, stack, variables):
        defaults = {"RUNBREAKER_SESSION_TIMEOUT_SECONDS": None}
        super().set_up(stack, variables | defaults)


def _owned(worker):
    return worker.metric("ledger_partitions") or 0
