"""The processor's parts that need no broker: splitting by size, when to tick, and the watchdog."""

import asyncio
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from runbreaker.log.interface import LogUnavailableError
from runbreaker.processor import ticker
from runbreaker.processor.publisher import SPLIT_BYTES, split


@pytest.mark.parametrize("seed", range(5))
def test_splitting_keeps_every_item_in_order_and_no_record_is_needlessly_large(seed):
    chance = random.Random(seed)
    sizes = chance.choices([10, 20_000, 2 * SPLIT_BYTES], weights=[300, 30, 1], k=chance.randrange(1, 3000))
    items = [str(number).zfill(size).encode() for number, size in enumerate(sizes)]

    records = list(split(items, b",".join))

    assert b",".join(records) == b",".join(items)
    assert all(len(record) <= SPLIT_BYTES or b"," not in record for record in records)


class TickBench:
    """A log whose clock is an hour ahead of this machine's."""

    def __init__(self, monkeypatch):
        self.now, self.ticks, self.away = 100.0, 0, False
        self.ahead = 3600
        monkeypatch.setattr(ticker, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(ticker, "steady_time", lambda: self.now)
        self.ticker = ticker.Ticker(self, 0)

    def log_time(self):
        return round((self.now + self.ahead) * 1000)

    async def append(self, partition, record, level):
        if self.away:
            raise LogUnavailableError
        self.ticks += 1
        return self.ticks - 1, self.log_time()

    async def after(self, seconds, *, due=None, applied=True):
        self.now += seconds
        self.ticker.poll(self.ticks if applied else 0, due, 1)
        await asyncio.sleep(0)
        return self.ticks


async def test_a_tick_comes_at_the_take_over_and_then_when_due_by_the_logs_clock(monkeypatch):
    ledgers = TickBench(monkeypatch)
    assert await ledgers.after(0) == 1
    due = ledgers.log_time() + 60_000
    assert await ledgers.after(59.9, due=due) == 1
    assert await ledgers.after(0.2, due=due) == 2
    assert await ledgers.after(1800) == 2
    assert await ledgers.after(1801) == 3


async def test_a_tick_is_repeated_each_second_until_the_ledger_has_passed_it(monkeypatch):
    ledgers = TickBench(monkeypatch)
    ledgers.away = True
    assert await ledgers.after(0) == 0
    ledgers.away = False
    assert await ledgers.after(1) == 1
    assert await ledgers.after(0.5, due=0, applied=False) == 1
    assert await ledgers.after(0.5, applied=False) == 2
    assert await ledgers.after(5) == 2


async def test_a_tick_timed_while_the_brokers_clock_is_behind_delays_no_expiry(monkeypatch):
    ledgers = TickBench(monkeypatch)
    await ledgers.after(0)
    due = ledgers.log_time() + 100_000
    ledgers.ahead -= 8 * 3600
    await ledgers.after(1, due=0)
    ledgers.ahead += 8 * 3600
    ticks = [await ledgers.after(1, due=due) for _ in range(100)]
    assert ticks[50] == ticks[97] == ticks[99] - 2


def test_the_watchdog_ends_a_process_that_is_stuck_and_names_the_cause():
    program = """
import time
from runbreaker.processor.watchdog import Watchdog
watchdog = Watchdog(0.5)
with watchdog.watching("what ended"):
    pass
watchdog.progress("a rebalance")
time.sleep(120)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (1, "Exiting: a rebalance made no progress in 0.5 seconds.\n")
