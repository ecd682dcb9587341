"""`rebuild` from a log that no longer reaches back to the start."""

from unittest.mock import AsyncMock

import pytest

from runbreaker.history.queries.receipts import events_after, run_receipts
from runbreaker.history.writing.batches import write
from runbreaker.history.writing.chains import Chain
from runbreaker.history.writing.rebuild import Rebuilt, rebuild
from runbreaker.schemas.errors import SetupError
from tests.history.story import ListFeed, Story, get_run


@pytest.fixture
async def rebuild_from(database):
    stored = await database.tuples(tuple[str], "SELECT DISTINCT org_id FROM runbreaker.receipt_log")

    async def rebuild_from(records, *known):
        known = [*known, *(org_id for (org_id,) in stored)]
        return await rebuild(database, lambda: ListFeed(records), known, lambda *_: None)

    return rebuild_from


async def test_what_is_older_than_the_log_stays(database, story, rebuild_from):
    idle = Story(story.org_id + "_idle")
    for each in story, idle:
        each.open("old")
        each.add("served", "old", cost=1)
        each.open("new")
        await each.store(database)

    assert await rebuild_from(story.records[2:], story.org_id, idle.org_id) == [Rebuilt(story.org_id, 3, 3, 0)]
    for each in story, idle:
        assert (await run_receipts(database, each.org_id, "old")).data == each.receipts[:2]
        assert await get_run(database, each.org_id, "old") == each.runs["old"]


async def test_subscribers_pass_a_gap_that_the_log_cannot_fill(database, story, rebuild_from):
    story.open("r")
    story.add("served", "r", cost=1)
    tripped = story.close("r", "tripped")
    await write(database, story.receipts[::2], [], {story.org_id: Chain(1)})
    assert (await events_after(database, story.org_id, 0)).receipts == []

    await rebuild_from(story.records[2:], story.org_id)
    assert (await events_after(database, story.org_id, 0)).receipts == [tripped]


async def test_an_empty_log_changes_nothing(database, story, rebuild_from):
    story.open("r")
    await story.store(database)
    with pytest.raises(SetupError, match="holds no events"):
        await rebuild_from([])
    assert (await run_receipts(database, story.org_id, "r")).data == story.receipts


async def test_tables_that_drop_repeated_inserts_stay_whole(database, story, rebuild_from):
    """As replicated tables and ClickHouse Cloud's do."""
    tables = ("receipt_log", "run_states", "run_tree", "receipt_marks")
    for table in tables:
        await database.command(
            f"ALTER TABLE runbreaker.{table} MODIFY SETTING non_replicated_deduplication_window = 99"
        )
    story.open("r")
    story.add("served", "r", cost=1)
    for _ in range(2):
        assert await rebuild_from(story.records, story.org_id) == [Rebuilt(story.org_id, 1, 2, 0)]
        assert (await run_receipts(database, story.org_id, "r")).data == story.receipts
        assert await get_run(database, story.org_id, "r") == story.runs["r"]


async def test_nothing_is_removed_if_the_inserts_do_not_show(database, story, rebuild_from, monkeypatch):
    story.open("r")
    await story.store(database)
    monkeypatch.setattr(database.engine, "insert", AsyncMock())
    with pytest.raises(SetupError, match="nothing was removed"):
        await rebuild_from(story.records, story.org_id)
    assert (await run_receipts(database, story.org_id, "r")).data == story.receipts
