"""Old commands and events are deleted, but never one that is not yet checkpointed or stored."""

import sys
import time

from runbreaker.log.kafka import trimming
from runbreaker.log.kafka.feed import KafkaFeed
from runbreaker.log.kafka.layout import Topics
from runbreaker.log.kafka.settings import TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.codec import EVENTS
from runbreaker.schemas.events import Events
from tests.support.kafka_records import read_all, write
from tests.support.ledger_workers import COST
from tests.support.waiting import eventually_async

# A worker that trims all the time, and takes every record for a month old.
HASTY = """
import time
from runbreaker.cli.main import main
from runbreaker.log.kafka import trimming
trimming._TRIM_SECONDS, trimming.steady_time = 0.5, lambda: time.time() + 30 * 86_400
main()
"""


async def test_a_record_goes_only_once_it_is_both_old_and_read(settings, monkeypatch):
    await migrate(settings, TopicSettings(partitions=1, retention_days=2))
    topics, feed = Topics(settings.topic_prefix), KafkaFeed(settings, "history")

    async def left_after(days, checkpointed):
        monkeypatch.setattr(trimming, "steady_time", lambda: time.time() + days * 86_400)
        await trimming.trim(settings, {0: checkpointed})
        return [[record.offset for record in await read_all(settings, topic)] for topic in topics.trimmed]

    for topic in topics.trimmed:
        await write(settings, topic, EVENTS.encode(Events([], [])))
    await feed.start()
    await eventually_async(lambda: feed.poll(0.1))
    assert await left_after(100, checkpointed=0) == [[0, 1], [0]]
    await feed.commit()
    await feed.stop()
    await write(settings, topics.events, EVENTS.encode(Events([], [])))

    assert await left_after(1, checkpointed=1) == [[0, 1], [0, 1]]
    assert await left_after(3, checkpointed=1) == [[0, 1], [1]]
    assert await left_after(100, checkpointed=1) == [[1], [1]]


async def test_a_worker_trims_what_it_has_checkpointed_and_an_empty_one_goes_on_from_there(ledgers):
    worker = await ledgers.open()
    await ledgers.call("run")
    worker.stop()
    worker.command[:1] = sys.executable, "-c", HASTY
    worker.start()

    async def trimmed():
        return not await read_all(ledgers.settings, ledgers.topics.commands)

    await eventually_async(trimmed)
    worker.stop()
    ledgers.start_worker()
    assert (await ledgers.call("run")).run_spent == COST
    assert (await ledgers.chain())[0].seq == 1  # events are kept for ever by default
