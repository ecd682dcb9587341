"""A worker steps over bytes that are no command, and stops at anything that could fork the log or forget money."""

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewPartitions, NewTopic, RecordsToDelete

from runbreaker.log.kafka.connection import client_options
from runbreaker.log.kafka.layout import administer
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import AdoptRules, Commands, Tick
from tests.support.kafka_records import NEWER_SCHEMA, write
from tests.support.ledger_workers import COST
from tests.support.waiting import eventually_async

TICK = COMMANDS.encode(Commands("test", 0, [Tick()]))


async def stops_saying(worker, message):
    status, log = await worker.exit()
    assert status != 0
    assert message in log
    assert "Traceback" not in log


async def test_poison_records_are_receipted_by_offset_and_change_nothing(ledgers):
    worker = await ledgers.open()
    await ledgers.call("run")
    poisons = [b"junk", b"", None, TICK[:-2], COMMANDS.encode(Commands("not an id!", 0, [Tick()]))]
    offsets = [await write(ledgers.settings, ledgers.topics.commands, each, key=b"poison") for each in poisons]

    assert (await ledgers.call("run")).run_spent == COST
    await ledgers.chain()
    rejected = [receipt for receipt in await ledgers.receipts() if receipt.kind == "rejected"]
    assert [int(receipt.detail["offset"]) for receipt in rejected] == offsets
    assert worker.metric('ledger_rejected_total{partition="0"}') == len(poisons)


@pytest.mark.parametrize(
    "record", [NEWER_SCHEMA, COMMANDS.encode(Commands("test", 0, [AdoptRules(999)]))], ids=["schema", "rules"]
)
async def test_a_record_of_a_later_release_stops_every_worker_at_its_offset(ledgers, record):
    worker = await ledgers.open()
    await ledgers.call("run")
    offset = await write(ledgers.settings, ledgers.topics.commands, record)
    await write(ledgers.settings, ledgers.topics.commands, b"junk")

    message = f"Upgrade this process. While applying offset {offset} of partition 0."
    await stops_saying(worker, message)
    await stops_saying(ledgers.start_worker(), message)
    kinds = {receipt.kind for receipt in await ledgers.receipts()}
    assert "served" in kinds
    assert "rejected" not in kinds


async def test_a_log_that_no_longer_holds_the_next_command_stops_the_worker(ledgers):
    (await ledgers.open()).stop()
    offset = await write(ledgers.settings, ledgers.topics.commands, TICK)
    async with administer(ledgers.settings) as admin:
        await admin.delete_records({TopicPartition(ledgers.topics.commands, 0): RecordsToDelete(offset + 1)})

    await stops_saying(ledgers.start_worker(), f"begins at offset {offset + 1}")


async def test_a_log_shorter_than_the_checkpoint_stops_the_worker(ledgers):
    worker = await ledgers.open()
    for _ in range(20):
        await ledgers.call("run")
    worker.stop()
    async with administer(ledgers.settings) as admin:
        await admin.delete_topics([ledgers.topics.commands])
        await admin.create_topics([NewTopic(ledgers.topics.commands, 1, 1)])

    await stops_saying(ledgers.start_worker(), "commands were lost")


async def test_a_hole_in_the_offsets_stops_the_worker(ledgers):
    worker = await ledgers.open()
    options = client_options(ledgers.settings) | {"transactional_id": ledgers.settings.topic_prefix}
    async with AIOKafkaProducer(**options) as producer, producer.transaction():
        await producer.send_and_wait(ledgers.topics.commands, TICK, partition=0)

    async def tick_until_it_stops():
        await write(ledgers.settings, ledgers.topics.commands, TICK)
        return not worker.running

    await eventually_async(tick_until_it_stops)
    await stops_saying(worker, "neither compacted nor written in transactions")


async def test_a_worker_refuses_another_number_of_partitions(ledgers):
    async with administer(ledgers.settings) as admin:
        await admin.create_partitions({ledgers.topics.commands: NewPartitions(2)})

    await stops_saying(ledgers.start_worker(), "has 2 partitions, but this installation was laid out with 1")
