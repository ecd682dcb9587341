"""KafkaLog and KafkaFeed on a real broker, with the test in the ledger's place."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.connection import MAX_RECORD_BYTES, client_options
from runbreaker.log.kafka.feed import KafkaFeed
from runbreaker.log.kafka.layout import Topics
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.log.outbox import MAX_RECORD_COMMANDS
from runbreaker.schemas.answers import Answers, Done
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY, EVENTS, NewerSchemaError, check
from runbreaker.schemas.commands import Bill, Commands, Heartbeat, Inspect, Settle, Tick
from runbreaker.schemas.directory import DirectoryRow, OrgEntry
from runbreaker.schemas.events import Events, Receipt
from runbreaker.schemas.fields import partition_of
from tests.support.kafka_records import NEWER_SCHEMA, read_all, write
from tests.support.waiting import eventually_async

ORGS = {partition_of(org, 2): org for org in "abcdefgh"}


@pytest.fixture
async def topics(settings):
    await migrate(settings, TopicSettings(partitions=2))
    return Topics(settings.topic_prefix)


@pytest.fixture
async def log(settings, topics):
    log = KafkaLog(settings)
    log.heard = asyncio.Queue()
    await log.start("me", 70, lambda partition, answers: log.heard.put_nowait((partition, answers)))
    yield log
    await log.stop()


def org_row(org_id):
    return {"key": f"{org_id}/org/".encode(), "value": DIRECTORY.encode(DirectoryRow(OrgEntry(org_id, org_id, 0)))}


def events(org_id, seq):
    return EVENTS.encode(Events([Receipt(org_id, seq, "served", 0)], []))


async def poll_seqs(feed, count):
    seqs = []
    async with asyncio.timeout(60):
        while len(seqs) < count:
            seqs += [receipt.seq for record in await feed.poll(0.1) for receipt in record.receipts]
    return seqs


async def test_only_its_own_answers_are_decoded(settings, topics, log):
    partition = 70 % 32
    await write(settings, topics.replies, NEWER_SCHEMA, partition, key=b"another")  # would be fatal if decoded
    await write(settings, topics.replies, b"junk", partition, key=b"me")
    await write(settings, topics.replies, ANSWERS.encode(Answers(1, [Done(7)])), partition, key=b"me")

    assert await asyncio.wait_for(log.heard.get(), 60) == (1, [Done(7)])
    assert log.heard.empty()


async def test_the_directory_shows_committed_rows_only(settings, topics, log):
    async with AIOKafkaProducer(**client_options(settings), transactional_id=settings.topic_prefix) as owner:
        await owner.begin_transaction()
        await owner.send_and_wait(topics.directory, partition=0, **org_row("aborted"))
        await log.refresh_directory()
        assert log.directory.orgs == {}
        await owner.abort_transaction()
        async with owner.transaction():
            await owner.send_and_wait(topics.directory, partition=0, **org_row("committed"))

    async def shown():
        await log.refresh_directory()
        return log.directory.orgs

    assert list(await eventually_async(shown)) == ["committed"]
    await log.refresh_directory()  # ends, although the last offset is a marker that no reader is handed


async def test_a_refresh_sees_every_row_written_before_it_and_a_crowd_shares_one(settings, topics, log, monkeypatch):
    reads, ends = [], log._ends
    monkeypatch.setattr(log, "_ends", lambda partitions: reads.append(partitions) or ends(partitions))
    for number in range(5):
        await write(settings, topics.directory, partition=number % 2, **org_row(f"org{number}"))
        await asyncio.gather(*(log.refresh_directory() for _ in range(200)))
        assert f"org{number}" in log.directory.orgs
    assert len(reads) == 5


async def test_a_log_that_can_no_longer_be_read_says_so_and_is_still_written(settings, topics, log):
    await write(settings, topics.directory, NEWER_SCHEMA, key=b"a/key/b")

    async def closed():
        return log.silent_for() == float("inf")

    await eventually_async(closed)
    with pytest.raises(LogUnavailableError, match="Upgrade this process"):
        await log.refresh_directory()
    await log.append(0, Commands("me", 0, [Tick()]))
    assert COMMANDS.decode((await read_all(settings, topics.commands))[-1].value).sender == "me"


async def test_the_largest_legal_records_fit(settings, topics, log):
    wide = "\N{COLLISION SYMBOL}"
    tags = {wide * 62 + f"{number:02}": wide * 256 for number in range(16)}
    bill = Bill(1, model=wide * 256, code=wide * 256, pricing=wide * 16_384)
    beat = Heartbeat(1, 2**62, [2**62 - number for number in range(200_000)])
    for command in (
        Settle(org_id="o" * 64, key_id="k" * 64, tags=tags, bill=bill),
        Inspect(org_id="o" * 64, run_ids=["r" * 128] * 500, key_ids=["k" * 64] * 500),
    ):
        check(command)
        await log.append(1, Commands("me", 0, [beat, *[command] * (MAX_RECORD_COMMANDS - 1)]))

    records = await read_all(settings, topics.commands, 1)
    del records[0]  # the adoption
    assert [len(COMMANDS.decode(record.value).commands) for record in records] == [MAX_RECORD_COMMANDS] * 2
    assert all(5 << 20 < len(record.value) < MAX_RECORD_BYTES for record in records)


async def test_a_feed_repeats_what_was_not_committed_and_nothing_that_was(settings, topics):
    async def feed():
        started = KafkaFeed(settings, "history")
        await started.start()
        return started

    await write(settings, topics.events, events("a", 1))
    await write(settings, topics.events, b"junk")
    first = await feed()
    assert await poll_seqs(first, 1) == [1]
    await first.commit()
    await write(settings, topics.events, events("a", 2))
    assert await poll_seqs(first, 1) == [2]
    await write(settings, topics.events, events("a", 3))
    assert await first.lag() == 1
    await first.stop()

    second = await feed()
    assert await poll_seqs(second, 2) == [2, 3]
    await write(settings, topics.events, NEWER_SCHEMA)
    for _ in range(2):  # it is never stepped over
        with pytest.raises(NewerSchemaError):
            await poll_seqs(second, 1)
    await second.stop()


async def test_feeds_of_a_group_share_the_organizations_and_inherit_each_others(settings, topics):
    first, second = feeds = [KafkaFeed(settings, "history") for _ in range(2)]
    for feed in feeds:
        await feed.start()

    async def shared():
        await asyncio.gather(*(feed.poll(0.05) for feed in feeds))
        owned = [[org for org in ORGS.values() if feed.owns(org)] for feed in feeds]
        return len(owned[0]) == len(owned[1]) == 1 and owned[0] != owned[1]

    await eventually_async(shared)
    for partition, org in ORGS.items():
        await write(settings, topics.events, events(org, 1 if first.owns(org) else 2), partition)
    assert (await poll_seqs(first, 1), await poll_seqs(second, 1)) == ([1], [2])
    await first.commit()
    await second.stop()

    assert await poll_seqs(first, 1) == [2]
    assert all(first.owns(org) for org in ORGS.values())
    await first.stop()


async def test_a_feed_without_a_group_reads_all_up_to_its_start_and_commits_nothing(settings, topics):
    for partition, org in ORGS.items():
        await write(settings, topics.events, events(org, partition), partition)
    for written in (2, 3):
        feed = KafkaFeed(settings, None, until_now=True)
        await feed.start()
        await write(settings, topics.events, events("a", written))
        assert await feed.lag() == written
        assert set(await poll_seqs(feed, written + 1)) == set(range(written + 1))
        assert await feed.lag() == 0
        await feed.commit()
        await feed.stop()
