"""A real embedded ledger with a sink on it, for tests of what compares the two."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.migrations import migrate
from runbreaker.history.queries.receipts import stored_through
from runbreaker.history.settings import HistorySettings
from runbreaker.history.writing.sink import Sink
from runbreaker.log.embedded.feed import EmbeddedFeed
from runbreaker.log.embedded.host import Host
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Admit, Bill, Charge, CreateKey, CreateOrg, Inspect, Quote, RunTerms, Settle
from runbreaker.schemas.directory import KeyEntry, MemberEntry, hash_secret

CALL = 12_500_000


class Books:
    """One organization's dealings with a ledger."""

    def __init__(self, link, database, org_id):
        self.link, self.database, self.org_id = link, database, org_id

    async def found(self):
        owner = MemberEntry(self.org_id, "mem_1", "Owner", "owner", hash_secret(f"token {self.org_id}"))
        key = KeyEntry(self.org_id, "key_1", "agents", hash_secret(f"key {self.org_id}"))
        await self.link.change(CreateOrg(org_id=self.org_id, actor="operator", name=self.org_id, owner=owner))
        await self.link.change(CreateKey(org_id=self.org_id, actor="mem_1", key=key))
        return self

    async def call(self, run_id, *, budget=None, parent="", tags=None, **bill):
        request = {"org_id": self.org_id, "key_id": "key_1", "tags": tags or {}}
        admit = Admit(**request, run=RunTerms(run_id, budget, parent_id=parent), model="m", quote=Quote(CALL))
        if (await self.link.request(admit)).outcome == "admitted":
            await self.link.end_and_wait(Settle(**request, counter=admit.counter, bill=Bill(CALL, model="m", **bill)))
        return self.link.call_id(admit.counter)

    async def charge(self, run_id, amount, *, parent="", label=""):
        run = RunTerms(run_id, parent_id=parent)
        await self.link.request(Charge(org_id=self.org_id, key_id="key_1", run=run, amount=amount, label=label))

    async def stored(self):
        """The ledger's seq, once the history has reached it."""
        seq = (await self.link.ask(Inspect(org_id=self.org_id), 30)).seq
        async with asyncio.timeout(60):
            while await stored_through(self.database, self.org_id) < seq:
                await asyncio.sleep(0.05)
        return seq


@asynccontextmanager
async def ledger_with_history(data):
    """Gives a link and the database. It is always chDB: `rebuild` would sweep other tests' rows out of a server."""
    async with AsyncExitStack() as stack:
        host = Host(data)
        await host.start()
        stack.push_async_callback(host.stop)
        database = Database(HistorySettings.embedded(data))
        stack.push_async_callback(database.close)
        await migrate(database)
        sink = Sink(database, EmbeddedFeed(data, data / "history" / "position"))
        await sink.start()
        stack.push_async_callback(sink.stop)
        link = Link(host.log())
        await link.start()
        stack.push_async_callback(link.stop)
        yield link, database
