"""Partitions changing hands between real workers: by SIGTERM, by SIGKILL, and behind a frozen worker's back."""

from aiokafka import AIOKafkaProducer

from runbreaker.log.kafka.log import KafkaLog
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import Check, Commands, RevokeKey, RunTerms, SetPolicy
from tests.support.kafka_records import read_all, write
from tests.support.ledger_workers import COST, KEY, ORG, SECRET
from tests.support.waiting import eventually_async


async def test_sigterm_checkpoints_and_leaves_so_that_nothing_is_replayed_or_waited_for(ledgers):
    (await ledgers.open()).stop()
    # A session this long shows that the hand-over does not wait for it to run out.
    leaving = await ledgers.start_worker(session_timeout_seconds=300).serving()
    spare = await ledgers.start_worker().serving()
    await leaving.serving()
    assert (leaving.metric("ledger_partitions"), spare.metric("ledger_partitions")) == (1, 0)
    for _ in range(10):
        await ledgers.call("run")
    await ledgers.inspect()

    leaving.term()
    status, log = await leaving.exit()

    assert (status, log.count("taken over"), "Traceback" in log) == (0, 1, False)
    assert (await ledgers.call("run")).run_spent == 10 * COST
    assert await ledgers.chain() == await ledgers.receipts()


async def test_after_sigkill_a_worker_with_older_tables_catches_up_and_repeats_only_what_was_said(ledgers):
    first = await ledgers.open()
    await ledgers.call("open")
    first.stop()
    second = await ledgers.start_worker().serving()
    for _ in range(2):
        await ledgers.call("runaway", 2 * COST)
    await ledgers.link.change(SetPolicy(org_id=ORG, actor="test", fields=["timezone"]))  # forces a checkpoint
    await ledgers.call("open")
    second.kill()

    third = ledgers.start_worker(first.data)

    assert (await ledgers.call("runaway", 100 * COST)).code == "budget_exceeded"
    assert (await ledgers.call("open")).run_spent == 2 * COST
    assert sum(receipt.cost for receipt in await ledgers.chain()) == 5 * COST
    assert "[BUDGET] run runaway tripped: $0.025000 >= $0.025000" in second.output
    assert "Restoring it anew" not in third.output


async def test_a_worker_that_wakes_after_a_take_over_is_fenced_and_revives_no_key(ledgers):
    frozen = await ledgers.open()
    await ledgers.start_worker().serving()
    await frozen.serving()
    await ledgers.call("run")  # not yet checkpointed, unless this machine is very slow
    frozen.freeze()
    await ledgers.call("run")
    await ledgers.link.change(RevokeKey(org_id=ORG, actor="test", key_id=KEY))
    written = len(await read_all(ledgers.settings, ledgers.topics.directory))

    frozen.thaw()

    async def gave_up():
        return not frozen.running or (frozen.ready() and frozen.metric("ledger_partitions") == 0)

    await eventually_async(gave_up)
    assert frozen.running or "another worker has taken it over" in frozen.output
    assert len(await read_all(ledgers.settings, ledgers.topics.directory)) == written
    reader = KafkaLog(ledgers.settings)
    await reader.start("reader", 0, print)
    await reader.stop()
    assert reader.directory.key(SECRET).revoked_at
    assert (await ledgers.call("run")).code == "invalid_api_key"
    assert sum(receipt.cost for receipt in await ledgers.chain()) == 2 * COST


async def test_a_fenced_worker_commits_nothing_and_exits(ledgers):
    worker = await ledgers.open()
    opening = Check(counter=1, org_id=ORG, key_id=KEY, run=RunTerms("run"))
    usurper = f"{ledgers.settings.topic_prefix}.ledger-0"
    async with AIOKafkaProducer(bootstrap_servers=ledgers.settings.kafka, transactional_id=usurper):
        await write(ledgers.settings, ledgers.topics.commands, COMMANDS.encode(Commands("edge", 0, [opening])))
        status, log = await worker.exit()

    assert status == 1
    assert "another worker has taken it over" in log
    assert await read_all(ledgers.settings, ledgers.topics.changelogs["runs"]) == []


async def test_a_checkpoint_of_many_batches_is_whole_on_disk_and_in_kafka(ledgers):
    worker = await ledgers.open()
    names, tags = [f"run-{number}" for number in range(1200)], {"a": "x" * 256, "b": "y" * 256}
    opening = [
        Check(counter=n, org_id=ORG, key_id=KEY, run=RunTerms(name), tags=tags) for n, name in enumerate(names, 1)
    ]
    await write(ledgers.settings, ledgers.topics.commands, COMMANDS.encode(Commands("edge", 0, opening)))

    async def runs():
        return [
            run for start in range(0, 1200, 400) for run in (await ledgers.inspect(*names[start : start + 400])).runs
        ]

    before = await runs()
    assert [run.id for run in before] == names
    for data in (worker.data, None):
        worker.stop()
        worker = ledgers.start_worker(data)
        assert await runs() == before
    assert [receipt.run_id for receipt in await ledgers.chain() if receipt.kind == "opened"] == names


async def test_two_workers_may_not_share_a_directory(ledgers):
    first = await ledgers.start_worker().serving()
    status, log = await ledgers.start_worker(first.data).exit()
    assert status != 0
    assert "Another ledger worker is using" in log
