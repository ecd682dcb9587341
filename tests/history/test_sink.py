"""The sink, against repeats, gaps, forks, outages and a kill between any two of its steps."""

import random
from contextlib import asynccontextmanager

import msgspec
import pytest
from prometheus_client import CollectorRegistry

from runbreaker.history.clickhouse.database import Database, HistoryUnavailableError
from runbreaker.history.queries.receipts import events_after, run_receipts, stored_through
from runbreaker.history.writing import sink as sink_module
from runbreaker.history.writing.chains import Chain
from runbreaker.history.writing.sink import Sink
from runbreaker.schemas.events import Events, chain_hash
from tests.history.story import ListFeed, get_run, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sink_module, "INSERT_SECONDS", 0)
    monkeypatch.setattr(sink_module, "_STOP_SECONDS", 0.2)


@asynccontextmanager
async def running(database, feed, **options):
    """Gives a function that reads the sink's metrics."""
    registry = CollectorRegistry()
    sink = Sink(database, feed, registry=registry, **options)
    await sink.start()
    try:
        yield lambda name: registry.get_sample_value(f"runbreaker_history_{name}")
    finally:
        await sink.stop()


class Failing:
    """An engine that fails from the moment it is asked to insert into one table, until it is mended."""

    def __init__(self, engine, table):
        self.engine, self.table = engine, table
        self.read = engine.read

    async def insert(self, table, lines):
        if table == self.table:
            raise HistoryUnavailableError("connection refused")
        await self.engine.insert(table, lines)


def tripped_run(story, calls=3):
    story.open("r")
    for _ in range(calls):
        story.add("served", "r", cost=10)
    story.close("r", "tripped")
    return story.records


async def assert_whole(database, story):
    assert (await run_receipts(database, story.org_id, "r", limit=1000)).data == story.receipts
    assert await get_run(database, story.org_id, "r") == story.runs["r"]
    assert (await events_after(database, story.org_id, 0)).receipts == [each for each in story.receipts if each.event]


async def test_repeats_are_dropped_and_readers_are_woken_once(database, story):
    records, woken = tripped_run(story), []
    feed = ListFeed(records[:3] + records[1:3])
    async with running(database, feed, on_stored=woken.extend) as metric:
        await feed.drained()
        feed.records += records[3:] + records[:2]
        await feed.drained()
        assert [metric(name) for name in ("receipts_total", "repeats_total", "gaps_total")] == [5, 4, 0]
        assert metric("hash_mismatches_total") == 0
    assert woken == story.receipts
    await assert_whole(database, story)


@pytest.mark.parametrize("table", ["receipt_log", "run_tree", "run_states", "receipt_marks"])
async def test_a_kill_before_any_insert_commits_nothing_and_loses_nothing(database, story, table):
    feed = ListFeed(tripped_run(story))
    async with running(Database(database.settings, Failing(database.engine, table)), feed) as metric:
        await until(lambda: metric("insert_failures_total"))
    assert (feed.committed, await stored_through(database, story.org_id)) == (0, 0)

    feed = ListFeed(story.records)
    async with running(database, feed):
        await feed.drained()
    await assert_whole(database, story)


async def test_a_kill_between_insert_and_commit_counts_nothing_twice(database, story):
    tripped_run(story)
    for expected in 5, 0:
        feed = ListFeed(story.records)
        async with running(database, feed) as metric:
            await feed.drained()
            assert (metric("receipts_total"), metric("hash_mismatches_total")) == (expected, 0)
    await assert_whole(database, story)


async def test_an_outage_holds_one_batch_and_then_catches_up(database, story, monkeypatch):
    monkeypatch.setattr(sink_module, "MAX_BATCH", 100)
    engine, feed = Failing(database.engine, "receipt_log"), ListFeed(tripped_run(story, calls=500))
    async with running(Database(database.settings, engine), feed) as metric:
        await until(lambda: metric("insert_failures_total") >= 2 and metric("lag_records") == 402)
        assert (feed.polled, feed.committed, metric("up")) == (100, 0, 0)
        engine.table = None
        await feed.drained()
        assert (metric("up"), metric("repeats_total")) == (1, 0)
    await assert_whole(database, story)


async def test_a_gap_alarms_and_holds_back_events_until_it_is_filled(database, story, caplog):
    records = tripped_run(story)
    feed = ListFeed(records[:2] + records[3:])
    async with running(database, feed) as metric:
        await feed.drained()
        assert (metric("gaps_total"), metric("open_gaps")) == (1, 1)
        assert "lacks receipts 3 to 3" in caplog.text
        batch = await events_after(database, story.org_id, 0)
        assert (batch.receipts, batch.through) == ([], 2)

        feed.records.append(records[2])
        await feed.drained()
        assert (metric("gaps_total"), metric("open_gaps")) == (1, 0)
    await assert_whole(database, story)


async def test_a_repeat_with_another_hash_alarms_and_is_not_stored(database, story, caplog):
    feed = ListFeed(tripped_run(story))
    forked = msgspec.structs.replace(story.receipts[1], cost=999)
    forked.hash = chain_hash(story.receipts[0].hash, forked)
    async with running(database, feed) as metric:
        await feed.drained()
        feed.records.append(Events([forked], []))
        await feed.drained()
        assert metric("hash_mismatches_total") == 1
    assert f"Receipt 2 of {story.org_id}" in caplog.text
    await assert_whole(database, story)


async def test_a_receipt_that_does_not_follow_the_last_one_alarms(database, story):
    feed = ListFeed(tripped_run(story))
    story.receipts[-1].cost = 1
    async with running(database, feed) as metric:
        await feed.drained()
        assert metric("hash_mismatches_total") == 1


async def test_an_organization_that_was_with_another_console_is_no_gap(database, story):
    records = tripped_run(story)
    ours, theirs = ListFeed(records[:1]), ListFeed(records[1:3])
    async with running(database, ours) as metric:
        await ours.drained()
        async with running(database, theirs):
            await theirs.drained()
        ours.records += records[3:]
        await ours.drained()
        assert (metric("gaps_total"), metric("hash_mismatches_total")) == (0, 0)
    await assert_whole(database, story)


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_knows_what_it_has_in_any_order(seed):
    seqs, chain, seen = random.Random(seed).choices(range(1, 30), k=80), Chain(), set()
    for seq in seqs:
        chain.add(seq, seq, f"h{seq}")
        seen.add(seq)
        assert {each for each in range(1, 31) if chain.has(each)} == seen
        assert chain.seq == min(set(range(1, 31)) - seen) - 1
        assert chain.hash == (f"h{chain.seq}" if chain.seq else "")
