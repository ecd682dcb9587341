"""Partitions changing hands between real workers: by SIGTERM, by SIGKILL, and behind a frozen worker's back."""

from aiokafka import AIOKafkaProducer

from runbreaker.log.kafka.log import KafkaLog
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import Check, Commands, RevokeKey, RunTerms, SetPolicy
from tests.kafka.bench import COST, KEY, ORG, SECRET
from tests.kafka.records import read_all, write
from tests.kafka.waiting import eventually_async


async def test_sigterm_checkpoints_and_leaves_so_that_nothing_is_replayed_or_waited_for(bench):
    (await bench.open()).stop()
    # A session this long shows that the hand-over does not wait for it to run out.
    leaving = await bench.start_worker(session_timeout_seconds=300).serving()
    spare = await bench.start_worker().serving()
    await leaving.serving()
    assert (leaving.metric("ledger_partitions"), spare.metric("ledger_partitions")) == (1, 0)
    for _ in range(10):
        await bench.call("run")
    await bench.inspect()

    leaving.term()
    status, log = await leaving.exit()

    assert (status, log.count("taken over"), "Traceback" in log) == (0, 1, False)
    assert (await bench.call("run")).run_spent == 10 * COST
    assert await bench.chain() == await bench.receipts()


async def test_after_sigkill_a_worker_with_older_tables_catches_up_and_repeats_only_what_was_said(bench):
    first = await bench.open()
    await bench.call("open")
    first.stop()
    second = await bench.start_worker().serving()
    for _ in range(2):
        await bench.call("runaway", 2 * COST)
    await bench.link.change(SetPolicy(org_id=ORG, actor="test", fields=["timezone"]))  # forces a checkpoint
    await bench.call("open")
    second.kill()

    third = bench.start_worker(first.data)

    assert (await bench.call("runaway", 100 * COST)).code == "budget_exceeded"
    assert (await bench.call("open")).run_spent == 2 * COST
    assert sum(receipt.cost for receipt in await bench.chain()) == 5 * COST
    assert "[BUDGET] run runaway tripped: $0.025000 >= $0.025000" in second.output
    assert "Restoring it anew" not in third.output


async def test_a_worker_that_wakes_after_a_take_over_is_fenced_and_revives_no_key(bench):
    frozen = await bench.open()
    await bench.start_worker().serving()
    await frozen.serving()
    await bench.call("run")  # not yet checkpointed, unless this machine is very slow
    frozen.freeze()
    await bench.call("run")
    await bench.link.change(RevokeKey(org_id=ORG, actor="test", key_id=KEY))
    written = len(await read_all(bench.settings, bench.topics.directory))

    frozen.thaw()

    async def gave_up():
        return not frozen.running or (frozen.ready() and frozen.metric("ledger_partitions") == 0)

    await eventually_async(gave_up)
    assert frozen.running or "another worker has taken it over" in frozen.output
    assert len(await read_all(bench.settings, bench.topics.directory)) == written
    reader = KafkaLog(bench.settings)
    await reader.start("reader", 0, print)
    await reader.stop()
    assert reader.directory.key(SECRET).revoked_at
    assert (await bench.call("run")).code == "invalid_api_key"
    assert sum(receipt.cost for receipt in await bench.chain()) == 2 * COST


async def test_a_fenced_worker_commits_nothing_and_exits(bench):
    worker = await bench.open()
    opening = Check(counter=1, org_id=ORG, key_id=KEY, run=RunTerms("run"))
    usurper = f"{bench.settings.topic_prefix}.ledger-0"
    async with AIOKafkaProducer(bootstrap_servers=bench.settings.kafka, transactional_id=usurper):
        await write(bench.settings, bench.topics.commands, COMMANDS.encode(Commands("edge", 0, [opening])))
        status, log = await worker.exit()

    assert status == 1
    assert "another worker has taken it over" in log
    assert await read_all(bench.settings, bench.topics.changelogs["runs"]) == []


async def test_a_checkpoint_of_many_batches_is_whole_on_disk_and_in_kafka(bench):
    worker = await bench.open()
    names, tags = [f"run-{number}" for number in range(1200)], {"a": "x" * 256, "b": "y" * 256}
    opening = [
        Check(counter=n, org_id=ORG, key_id=KEY, run=RunTerms(name), tags=tags) for n, name in enumerate(names, 1)
    ]
    await write(bench.settings, bench.topics.commands, COMMANDS.encode(Commands("edge", 0, opening)))

    async def runs():
        return [run for start in range(0, 1200, 400) for run in (await bench.inspect(*names[start : start + 400])).runs]

    before = await runs()
    assert [run.id for run in before] == names
    for data in (worker.data, None):
        worker.stop()
        worker = bench.start_worker(data)
        assert await runs() == before
    assert [receipt.run_id for receipt in await bench.chain() if receipt.kind == "opened"] == names


async def test_two_workers_may_not_share_a_directory(bench):
    first = await bench.start_worker().serving()
    status, log = await bench.start_worker(first.data).exit()
    assert status != 0
    assert "Another ledger worker is using" in log
