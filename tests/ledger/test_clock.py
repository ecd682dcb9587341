"""A wrong clock closes nothing for good, and stops nothing."""

import pytest

from runbreaker.ledger.machine import Ledger
from tests.ledger.scripted import run, usd, why

HOURS_8 = 8 * 3600


def live(ledger, seconds, error=0):
    """Time passes by the writers' clocks, while the log's is wrong by `error` seconds."""
    for _ in range(seconds):
        ledger.clock += 1000
        ledger.time = ledger.clock + error * 1000
        ledger.jump(0)


@pytest.fixture
def busy(newest):
    newest.clock = newest.time
    newest.cap("hour", 5)
    newest.call(run(ttl=120), 0.5)
    return newest


@pytest.mark.parametrize("error", [HOURS_8, -HOURS_8, 400 * 86_400])
def test_a_short_leap_expires_nothing_and_rolls_nothing_and_time_goes_on(busy, error):
    live(busy, 3, error)
    assert why(busy.call(run(), 0.1)) == "admitted"
    live(busy, 116)
    assert (busy.row().state, busy.caps()[0].spent, len(busy.warnings)) == ("open", usd(0.6), 1)
    live(busy, 1)
    assert busy.row().state == "expired"


def test_a_real_gap_expires_a_run_at_once(busy):
    busy.clock += HOURS_8 * 1000
    live(busy, 1)
    assert (busy.row().state, busy.caps()[0].spent, busy.warnings) == ("expired", 0, [])


def test_a_leap_that_lasts_is_believed_and_time_goes_on_when_it_is_undone(busy):
    live(busy, 30, HOURS_8)
    assert busy.row().state == "open"
    live(busy, 1, HOURS_8)
    assert busy.row().state == "expired"
    live(busy, 1)
    busy.call(run("after", ttl=60))
    assert Ledger(busy.store).next_due() == busy.time + 120_000
    live(busy, 120)
    assert busy.row("after").state == "expired"
