"""What a Link puts in the log, beyond what the simulator can see of its sender."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from runbreaker.log.directory import Directory
from runbreaker.log.link import Link
from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Done, Verdict
from runbreaker.schemas.codec import COMMANDS, MalformedError
from runbreaker.schemas.directory import LevelEntry


class RecordingLog:
    """Admits everything, and keeps what it was sent."""

    partitions = 1

    def __init__(self, level):
        self.directory = Directory()
        self.directory.levels[0] = LevelEntry(0, level, 0)
        self.records = []

    async def start(self, sender, reply_to, on_answers):
        self._on_answers = on_answers

    async def append(self, partition, record):
        self.records.append(record)
        verdicts = [Verdict(each.counter, "admitted") for each in record.commands if isinstance(each, c.Request)]
        self._on_answers(0, [Done(0), *verdicts])

    def silent_for(self):
        return 0

    async def stop(self):
        pass

    def sent(self, kind):
        return [command for record in self.records for command in record.commands if type(command) is kind]

    def progress(self):
        return [heartbeat.progress for heartbeat in self.sent(c.Heartbeat) if heartbeat.progress]


@asynccontextmanager
async def linked(level):
    log = RecordingLog(level)
    link = Link(log)
    await link.start()
    try:
        async with asyncio.timeout(30):
            yield link, log
    finally:
        await link.stop()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def admit(**fields):
    return c.Admit(org_id="org", key_id="key", quote=c.Quote(1), **fields)


async def test_a_heartbeat_carries_each_open_calls_latest_progress_once():
    async with linked(2) as (link, log):
        for _ in range(2):
            await link.request(admit())
        for progress in c.Progress(1, 5), c.Progress(2, 6), c.Progress(1, 7), c.Progress(99, 8):
            link.progress("org", progress)
        await until(log.progress)
        beats = len(log.sent(c.Heartbeat))
        await until(lambda: len(log.sent(c.Heartbeat)) > beats)
        assert log.progress() == [[c.Progress(1, 7), c.Progress(2, 6)]]


async def test_urgent_progress_does_not_wait_for_the_heartbeat_and_shares_one(monkeypatch):
    monkeypatch.setattr("runbreaker.log.link.HEARTBEAT_SECONDS", 3600)
    async with linked(2) as (link, log):
        await link.request(admit())
        for cost in range(100):
            link.progress("org", c.Progress(1, cost), urgent=True)
        await until(log.progress)
        assert log.progress() == [[c.Progress(1, 99)]]


async def test_progress_of_many_calls_is_spread_over_records_that_fit_the_log():
    async with linked(2) as (link, log):
        for counter in range(1, 1501):
            await link.request(admit())
            link.progress("org", c.Progress(counter, 1, "😀" * 256), urgent=True)
        await until(lambda: sum(map(len, log.progress())) == 1500)
        assert max(len(COMMANDS.encode(record)) for record in log.records) < 250_000


async def test_progress_out_of_bounds_cannot_spoil_a_record():
    async with linked(2) as (link, _):
        with pytest.raises(MalformedError):
            link.progress("org", c.Progress(1, -1))


@pytest.mark.parametrize("stalled", [False, True])
async def test_whoever_waits_for_a_settlement_is_told_once_whether_or_not_the_log_takes_it(stalled):
    log, told, taking = RecordingLog(2), [], asyncio.Event()
    link, append = Link(log, ledger_wait=0.1 if stalled else 60), log.append

    async def append_later(partition, record):
        await taking.wait()
        await append(partition, record)

    log.append = append_later
    await link.start()
    link.end(c.Cancel(counter=1, org_id="org"), lambda: 1 / 0)
    link.end(c.Cancel(counter=2, org_id="org"), lambda: told.append(len(log.sent(c.Cancel))))
    await (until(lambda: told) if stalled else asyncio.sleep(0.1))
    taking.set()
    await link.stop()
    assert (told, len(log.sent(c.Cancel))) == ([0 if stalled else 2], 2)
