"""The embedded log: what it keeps, and how another process reaches it."""

import asyncio
import errno
import shutil
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import pytest

from runbreaker.log.embedded.feed import EmbeddedFeed
from runbreaker.log.embedded.host import Host
from runbreaker.log.embedded.remote import RemoteLog, is_running
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Charge, Check, Commands, CreateKey, CreateOrg, Inspect, RunTerms, Tick
from runbreaker.schemas.directory import KeyEntry, MemberEntry, hash_secret
from runbreaker.schemas.errors import SetupError


@asynccontextmanager
async def hosted(data, *, remote=False, **options):
    host = Host(data, **options)
    await host.start()
    link = Link(RemoteLog(data) if remote else host.log())
    await link.start()
    try:
        if "o" not in link.directory.orgs:
            await link.change(CreateOrg(org_id="o", actor="", name="o", owner=MemberEntry("o", "m", "m", "owner", "h")))
            await link.change(CreateKey(org_id="o", actor="", key=KeyEntry("o", "k", "k", hash_secret("secret"))))
        yield host, link
    finally:
        await link.stop(0)
        await host.stop()


def charge(amount):
    return Charge(org_id="o", key_id="k", run=RunTerms("r", 100, ttl=60), amount=amount)


async def receipts(data, position=None):
    feed = EmbeddedFeed(data, position)
    await feed.start()
    found = [receipt for events in await feed.poll(0) for receipt in events.receipts]
    await feed.commit()
    await feed.stop()
    return found


async def test_commands_after_the_last_checkpoint_are_replayed_to_the_same_receipts(tmp_path):
    first, crashed = tmp_path / "first", tmp_path / "crashed"
    async with hosted(first) as (host, link):
        host.checkpoint = lambda: None
        await link.request(charge(30))
        shutil.copytree(first, crashed, ignore=shutil.ignore_patterns("*.socket"))
        del host.checkpoint
    assert "charged" not in [receipt.kind for receipt in await receipts(crashed)]
    async with hosted(crashed) as (_, link):
        assert (await link.ask(Inspect(org_id="o", run_ids=["r"]))).runs[0].spent == 30
    assert await receipts(crashed) == await receipts(first)


async def test_a_run_expires_with_no_traffic(tmp_path):
    now = 1_800_000_000
    async with hosted(tmp_path, clock=lambda: now) as (_, link):
        await link.request(charge(1))
        await asyncio.sleep(1.1)  # its last heartbeat
        now += 60
        async with asyncio.timeout(30):
            while (await receipts(tmp_path))[-1].kind != "expired":
                await asyncio.sleep(0.05)
    assert (await receipts(tmp_path))[-1].recorded_at == now * 1000


async def test_the_feed_goes_on_from_its_position(tmp_path):
    for amount in 1, 2:
        async with hosted(tmp_path) as (_, link):
            await link.request(charge(amount))
        fed = await receipts(tmp_path, tmp_path / "position")
        assert [receipt.cost for receipt in fed if receipt.kind == "charged"] == [amount]


async def test_another_process_sees_the_directory_and_gets_answers(tmp_path):
    async with hosted(tmp_path / ("long" * 40), remote=True) as (host, link):
        assert is_running(tmp_path / ("long" * 40))
        assert (await link.key("secret")).id == "k"
        assert (await link.request(charge(5))).run_spent == 5
        assert link.directory.orgs == host.directory.orgs
    assert not is_running(tmp_path / ("long" * 40))


async def test_a_log_that_cannot_be_written_admits_nothing_and_loses_no_charge(tmp_path):
    async with hosted(tmp_path) as (host, link):
        host._file._db.execute("PRAGMA query_only = ON")
        with pytest.raises(LogUnavailableError):
            await link.request(Check(org_id="o", key_id="k", run=RunTerms("r", 100)))
        with pytest.raises(LogUnavailableError):
            await link.request(charge(7))
        host._file._db.execute("PRAGMA query_only = OFF")
        assert (await link.ask(Inspect(org_id="o", run_ids=["r"]), 30)).runs[0].spent == 7


async def test_a_file_of_a_later_release_or_of_no_release_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "ledger.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(SetupError, match="later release"):
        await Host(tmp_path).start()
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(SetupError, match="cannot be opened"):
        await Host(tmp_path).start()
    assert path.read_bytes() == b"not a database" * 100


async def test_a_position_past_the_end_of_a_restored_log_skips_nothing(tmp_path):
    async with hosted(tmp_path):
        (tmp_path / "position").write_text("1000")
    assert (await receipts(tmp_path, tmp_path / "position"))[0].seq == 1


async def test_nothing_is_answered_or_published_before_its_sync_and_one_sync_serves_many(tmp_path):
    async with hosted(tmp_path) as (host, link):
        threads, disk, sync = [], threading.Event(), host._file.sync
        host._file.sync = lambda: (threads.append(threading.current_thread()), disk.wait(60), sync())
        key = KeyEntry("o", "new", "new", hash_secret("new"))
        asked = [link.change(CreateKey(org_id="o", actor="", key=key)), *(link.request(charge(1)) for _ in range(40))]
        asked = [*map(asyncio.ensure_future, asked), *(host.append(Commands("t", 0, [Tick()])) for _ in range(40))]
        done, _ = await asyncio.wait(asked, timeout=0.2)
        host.checkpoint()
        unsynced = done, host.directory.key("new"), await receipts(tmp_path)
        disk.set()
        await asyncio.gather(*asked)
        assert unsynced[:2] == (set(), None)
        assert "charged" not in [receipt.kind for receipt in unsynced[2]]
        assert len(threads) < 10
        assert threading.main_thread() not in threads


async def test_a_sync_that_fails_admits_nothing_and_ends_the_host(tmp_path):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    async with hosted(tmp_path) as (host, _):
        host._file.sync, before = fail, host._ledger.next
        for _ in range(2):
            with pytest.raises(LogUnavailableError):
                await host.append(Commands("edge", 0, [charge(1)]))
        assert host._ledger.next == before
        with pytest.raises(SetupError, match=r"could not be synced: .*Input/output error"):
            await host.failure
