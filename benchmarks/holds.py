"""How holds fit recorded agent runs, 8 at a time under one budget: python -m benchmarks.holds RECORDINGS

RECORDINGS has a run on each line, as JSON with `steps`. Of a step, this reads item 4 (seconds since the run began), 5
(bytes of the request's messages), 6 (prompt tokens), 7 (cached ones among them) and 8 (completion tokens). The ledger
and the quotes are the real ones and time is simulated, so the figures are the same on any machine. Exits 1 if learned
holds are over 5 times the cost, wait for over 20% of the working time, or overshoot by over 2%.
"""

import heapq
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import click

from runbreaker.cli.display import print_table
from runbreaker.ledger.machine import Ledger
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.routes import find_route
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.directory import KeyEntry, MemberEntry, Policy, Price
from runbreaker.schemas.fields import HoldSize
from runbreaker.schemas.levels import LEVEL
from runbreaker.schemas.money import DOLLAR, price_of
from tests.support.memory_store import MemoryStore

ORG, MODEL = "org", "recorded"
PRICE = Price(2 * DOLLAR, 12 * DOLLAR, cache_read=DOLLAR // 5)  # what the recordings were billed at
AT_A_TIME = 8
SHORTEST_CALL = 500  # milliseconds; the recordings give whole seconds
TARGETS = 5, 0.2, 0.02


class Recorded(NamedTuple):
    quote: c.Quote
    bill: c.Bill


Agent = Iterator[Recorded]


@dataclass
class Figures:
    hold_to_cost: list[float] = field(default_factory=list)
    overshoots: list[float] = field(default_factory=list)
    waiting: int = 0
    waiting_in_vain: int = 0  # for a refusal, which delays no work
    working: int = 0

    def headline(self) -> tuple[float, float, float]:
        return statistics.median(self.hold_to_cost), self.waiting / self.working, statistics.median(self.overshoots)


@cache
def _book() -> PriceBook:
    return PriceBook()


def calls_of(steps: list[list[int]]) -> list[Recorded]:
    """A call lasts until the run's next one began."""
    route = find_route("POST", "/v1/chat/completions")
    assert route is not None
    gaps = [(later[4] - step[4]) * 1000 for step, later in pairwise(steps)]
    calls = []
    for step, gap in zip(steps, [*gaps, int(statistics.median(gaps or [0]))], strict=True):
        size, prompt, cached, completion = step[5:9]
        body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "x" * size}]}).encode()
        counts = (prompt - cached, PRICE.input), (cached, PRICE.cache_read or 0), (completion, PRICE.output)
        cost = sum(price_of(*each) for each in counts)
        bill = c.Bill(cost, False, MODEL, prompt - cached, completion, cached, duration_ms=max(gap, SHORTEST_CALL))
        calls.append(Recorded(PricedRequest(route, body, _book(), {MODEL: PRICE}, Policy()).quote, bill))
    return calls


class Replay:
    """One ledger, and one edge that never fails."""

    def __init__(self, budget: int, holds: HoldSize) -> None:
        self.figures = Figures()
        self._budget, self._holds = budget, holds
        self._ledger = Ledger(MemoryStore())
        self._now = 1_800_000_000_000
        self._counters = count(1)
        self._asking: dict[int, tuple[Agent, Recorded, int]] = {}
        self._upstream: list[tuple[int, int, Agent, Recorded]] = []
        self._send(c.AdoptRules(LEVEL))
        self._change(c.CreateOrg, name=ORG, owner=MemberEntry(ORG, "owner", "owner", "owner", "hash"))

    def add_key(self, key_id: str) -> None:
        self._key = key_id
        self._change(c.CreateKey, key=KeyEntry(ORG, key_id, key_id, key_id))

    def run(self, runs: list[list[Recorded]]) -> None:
        """The recorded runs are the parallel agents of one run, until they end or are refused."""
        self._run = c.RunTerms(f"run{next(self._counters)}", self._budget, ageless=True, holds=self._holds)
        spent = 0
        for calls in runs:
            self._ask(iter(calls))
        while self._upstream:
            end, counter, agent, call = heapq.heappop(self._upstream)
            while self._now + 1000 < end:  # a silent edge would lose its lease
                self._now += 1000
                self._send(c.Heartbeat(0, 0))
            self._now, spent = end, spent + call.bill.cost
            self._send(c.Settle(counter=counter, org_id=ORG, key_id=self._key, bill=call.bill))
            self._ask(agent)
        assert not self._asking
        if spent >= self._budget:
            self.figures.overshoots.append(spent / self._budget - 1)

    def _ask(self, agent: Agent, since: int = 0) -> None:
        if call := next(agent, None):
            counter = next(self._counters)
            self._asking[counter] = agent, call, since or self._now
            who = {"counter": counter, "org_id": ORG, "key_id": self._key}
            self._send(c.Admit(**who, run=self._run, model=MODEL, quote=call.quote))

    def _hear(self, verdict: Verdict) -> None:
        if verdict.outcome == "offered":
            self._send(c.Confirm(counter=verdict.counter, org_id=ORG))
        elif verdict.outcome != "queued":
            agent, call, asked_at = self._asking.pop(verdict.counter)
            if verdict.outcome == "admitted":
                self.figures.waiting += self._now - asked_at
                self.figures.working += call.bill.duration_ms
                self.figures.hold_to_cost.append(verdict.hold / max(call.bill.cost, 1))
                heapq.heappush(self._upstream, (self._now + call.bill.duration_ms, verdict.counter, agent, call))
            elif verdict.code == "budget_busy":  # an SDK tries again
                self._ask(iter([call, *agent]), asked_at)
            else:
                self.figures.waiting_in_vain += self._now - asked_at

    def _change(self, kind: type[c.Change], **fields: object) -> None:
        self._send(kind(counter=next(self._counters), org_id=ORG, actor="owner", **fields))

    def _send(self, command: c.Command) -> None:
        for answer in self._ledger.apply(c.Commands("edge", 0, [command]), self._now).answers:
            if isinstance(answer, Verdict):
                self._hear(answer)


def measure(runs: list[list[Recorded]], budget: int, holds: HoldSize, one_key: bool) -> Figures:
    replay = Replay(budget, holds)
    for start in range(0, len(runs) - AT_A_TIME + 1, AT_A_TIME):
        if not (start and one_key):
            replay.add_key(f"key{start}")
        replay.run(runs[start : start + AT_A_TIME])
    return replay.figures


@click.command(help=__doc__)
@click.argument("recordings", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(recordings: Path) -> None:
    runs = [calls_of(json.loads(line)["steps"]) for line in recordings.read_bytes().splitlines()]
    cases: list[tuple[str, HoldSize, bool]] = [
        ("limit", "limit", True),
        ("learned", "learned", True),
        ("learned, on a new key each time", "learned", False),
    ]
    rows, missed = [], False
    for dollars in 1, 2:
        for name, holds, one_key in cases:
            figures = measure(runs, dollars * DOLLAR, holds, one_key)
            hold, waiting, overshoot = headline = figures.headline()
            shares = waiting, figures.waiting_in_vain / figures.working, overshoot, max(figures.overshoots)
            rows.append([f"${dollars}", name, f"{hold:.1f}", *(f"{share:.1%}" for share in shares)])
            missed |= holds == "learned" and any(got > target for got, target in zip(headline, TARGETS, strict=True))
    heads = [
        "Budget",
        "Holds",
        "Median hold to cost",
        "Waiting to working",
        "For a refusal",
        "Median overshoot",
        "Most",
    ]
    print_table(heads, rows, right=heads[2:])
    sys.exit(missed)


if __name__ == "__main__":
    main()
