"""Real ledger workers on one partition of their own, with the test as their only edge and console."""

import asyncio

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.layout import Topics
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.log.link import Link
from runbreaker.schemas.codec import EVENTS
from runbreaker.schemas.commands import Admit, Bill, CreateKey, CreateOrg, Inspect, Quote, RunTerms, Settle
from runbreaker.schemas.directory import KeyEntry, MemberEntry, hash_secret
from tests.support.cluster import Member
from tests.support.kafka_records import read_all
from tests.support.waiting import eventually_async

ORG, KEY, SECRET, COST = "org", "key", "secret", 12_500_000


class Worker(Member):
    def __init__(self, settings, data, **own):
        values = settings.model_dump(exclude_none=True) | {"session_timeout_seconds": 3} | own
        if settings.kafka_password:
            values["kafka_password"] = settings.kafka_password.get_secret_value()
        super().__init__("ledger", data, {f"RUNBREAKER_{name.upper()}": value for name, value in values.items()})

    async def serving(self):
        return await asyncio.to_thread(self.wait_until_ready)

    async def exit(self):
        """Its status, and all that it logged."""
        return await asyncio.to_thread(self.popen.wait, 120), self.output


class LedgerWorkers:
    def __init__(self, settings, folder):
        self.settings, self.topics, self.workers, self._folder = settings, Topics(settings.topic_prefix), [], folder

    async def __aenter__(self):
        await migrate(self.settings, TopicSettings(partitions=1))
        self.link = Link(KafkaLog(self.settings))
        await self.link.start()
        return self

    async def __aexit__(self, *_):
        for worker in self.workers:
            worker.kill()
            print(worker.output)
        await self.link.stop(timeout=0)

    def start_worker(self, data=None, **own):
        worker = Worker(self.settings, data or self._folder / f"data-{len(self.workers)}", **own)
        worker.start()
        self.workers.append(worker)
        return worker

    async def open(self):
        """A first worker, an organization and a key."""
        worker = await self.start_worker().serving()
        owner, key = MemberEntry(ORG, "owner", "", "owner", "0"), KeyEntry(ORG, KEY, "", hash_secret(SECRET))
        await self.link.change(CreateOrg(org_id=ORG, actor="test", name=ORG, owner=owner))
        await self.link.change(CreateKey(org_id=ORG, actor="test", key=key))
        return worker

    async def call(self, run_id, budget=1000 * COST):
        """The verdict, asking again for as long as the ledger is away. An admitted call is settled at COST."""

        async def attempt():
            admit = Admit(org_id=ORG, key_id=KEY, run=RunTerms(run_id, budget), quote=Quote(COST))
            try:
                verdict = await self.link.request(admit)
            except LogUnavailableError:
                return None
            if verdict.outcome == "admitted":
                await self.link.end_and_wait(Settle(counter=admit.counter, org_id=ORG, key_id=KEY, bill=Bill(COST)))
            return verdict

        return await eventually_async(attempt)

    async def inspect(self, *run_ids):
        return await self.link.ask(Inspect(org_id=ORG, run_ids=list(run_ids)), timeout=120)

    async def receipts(self):
        """As they stand on the events topic, repeats included."""
        records = await read_all(self.settings, self.topics.events)
        return [receipt for record in records for receipt in EVENTS.decode(record.value).receipts]

    async def chain(self):
        """The organization's receipts, once all are published, having checked that each repeat is identical."""
        head, by_seq = await self.inspect(), {}

        async def whole():
            for receipt in await self.receipts():
                assert receipt.org_id != ORG or by_seq.setdefault(receipt.seq, receipt) == receipt
            return head.seq in by_seq

        await eventually_async(whole)
        assert list(by_seq) == list(range(1, len(by_seq) + 1)), "first deliveries are in order, with no gap"
        assert by_seq[head.seq].hash == head.hash
        return list(by_seq.values())
