"""Keeps the ledger told of what an open call has cost so far, which is what it charges if this edge dies."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from runbreaker.log.link import Link
from runbreaker.metering.meters.meter import HEADROOM, Meter
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Progress

# Well within one heartbeat, and long enough that the quickest calls never pay for a forecast.
_FIRST_SECONDS: Final = 0.05
_LEAST_SECONDS: Final = 1.0


class ProgressReports:
    """A forecast has headroom in proportion to the call's age, so the reports come further and further apart."""

    __slots__ = ("_began", "_forecast", "_hold", "_link", "_org_id", "_timer", "_told", "_verdict", "request_id")

    def __init__(self, link: Link, org_id: str, verdict: Verdict, forecast: Callable[[], int]) -> None:
        self._link = link
        self._org_id = org_id
        self._verdict = verdict
        self._forecast = forecast
        self._began = monotonic()
        self._told = False
        self._hold = 0
        self._timer = asyncio.get_running_loop().call_later(_FIRST_SECONDS, self._report_in_time)
        self.request_id = ""

    @property
    def duration_ms(self) -> int:
        return round((monotonic() - self._began) * 1000)

    def report_news(self, meter: Meter) -> None:
        """The stream has shown more than the last report knew. Its first news is urgent, and so is a larger hold."""
        cost, self.request_id = meter.forecast(), self.request_id or meter.reply_id
        # Estimates err high, so only a cost that has been seen enlarges the hold.
        passed = cost > max(self._hold, self._verdict.hold) and meter.spent() > self._verdict.hold
        if passed:
            self._hold = cost
        self._report(cost, urgent=passed or not self._told)
        self._told = True

    def stop(self) -> None:
        self._timer.cancel()
        del self._forecast  # it leads back to the call, which would wait for the garbage collector

    def _report_in_time(self) -> None:
        later = max(_LEAST_SECONDS, (monotonic() - self._began) * (HEADROOM - 1))
        self._timer = asyncio.get_running_loop().call_later(later, self._report_in_time)
        self._report(self._forecast(), urgent=False)

    def _report(self, cost: int, *, urgent: bool) -> None:
        self._link.progress(self._org_id, Progress(self._verdict.counter, cost, self.request_id, self._hold), urgent)
