"""A command's cost with 100,000 runs, holds and waiters, or tag values, against 1,000: python -m benchmarks.ledger

The ledgers are in this process and take turns. The time is the CPU's, for applying records and cutting checkpoints;
no codec and no disk is in it. Exits 1 if anything takes more than twice as long on the larger.
"""

import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from itertools import count

import click

from runbreaker.cli.display import print_table
from runbreaker.ledger.machine import Ledger, Output
from runbreaker.schemas import commands as c
from runbreaker.schemas.directory import Cap, KeyEntry, MemberEntry, Policy
from runbreaker.schemas.levels import LEVEL
from runbreaker.schemas.money import DOLLAR, MAX_LIMIT
from tests.support.memory_store import MemoryStore

ORG = "org"
COST = DOLLAR // 100
MOST = 2.0
TURN = 200  # repetitions between checkpoints


class Crowd:
    """`size` open runs, holds and waiters, and so many `values` of a capped tag.

    Half of the runs are full and have a waiter; the rest have one at a cap.
    """

    def __init__(self, size: int, values: int) -> None:
        self._values = values
        self._half = size = size // 2
        self._store = MemoryStore()
        self.ledger = Ledger(self._store)
        self._time = 1_800_000_000_000
        self._counters = count(1)
        self._rng = random.Random(0)
        self._send(c.AdoptRules(LEVEL))
        self._change(c.CreateOrg, name=ORG, owner=MemberEntry(ORG, "owner", "owner", "owner", "hash"))
        self._change(c.SetPolicy, policy=Policy(max_wait_seconds=86_400), fields=["max_wait_seconds"])
        self._change(c.SetCap, window="day", cap=Cap("day", MAX_LIMIT))
        for key in "free", "capped":
            self._change(c.CreateKey, key=KeyEntry(ORG, key, key, key))
        self._change(c.SetCap, key_id="capped", window="total", cap=Cap("total", 25 * DOLLAR))
        self._change(c.SetCap, tag="customer", window="day", cap=Cap("day", MAX_LIMIT))
        for number in range(self._values):
            self._settle(self._admit("", COST, "admitted", customer=number), 1)
        for number in range(size):
            self._admit(f"roomy{number}", COST, "admitted")
        self._holders = [self._admit(f"full{number}", 25 * DOLLAR, "admitted") for number in range(size)]
        for number in range(size):
            self._admit(f"full{number}", 25 * DOLLAR, "queued")
        self._at_cap = self._admit("", 25 * DOLLAR, "admitted", "capped")
        for number in range(size):
            self._admit(f"roomy{number}", 25 * DOLLAR, "queued", "capped")
        self.checkpoint()

    def checkpoint(self) -> None:
        self._store.write(self.ledger.checkpoint().rows)
        self.ledger.checkpointed()

    def serve(self) -> None:
        self._settle(self._admit(f"roomy{self._rng.randrange(self._half)}", COST, "admitted"), 1)

    def serve_customer(self) -> None:
        self._settle(self._admit("", COST, "admitted", customer=self._rng.randrange(self._values)), 1)

    def cap_customer(self) -> None:
        cap = Cap("month", MAX_LIMIT - next(self._counters))
        self._change(c.SetCap, tag="customer", value=str(self._rng.randrange(self._values)), window="month", cap=cap)

    def open_and_finish(self) -> None:
        run_id = f"new{next(self._counters)}"
        self._settle(self._admit(run_id, COST, "admitted"), 1)
        self._send(c.Finish(counter=next(self._counters), org_id=ORG, key_id="free", run_id=run_id))

    def wake_at_run(self) -> None:
        number = self._rng.randrange(self._half)
        self._holders[number] = self._hand_over(self._holders[number])
        self._admit(f"full{number}", 25 * DOLLAR, "queued")

    def wake_at_cap(self) -> None:
        self._at_cap = self._hand_over(self._at_cap)
        self._admit(f"roomy{self._rng.randrange(self._half)}", 25 * DOLLAR, "queued", "capped")

    def give_up(self) -> None:
        counter = self._admit(f"roomy{self._rng.randrange(self._half)}", COST, "queued", "capped")
        self._send(c.Cancel(counter=counter, org_id=ORG))

    def tick(self) -> None:
        self._send(c.Tick())

    def _hand_over(self, counter: int) -> int:
        [offer] = self._settle(counter, 0).answers
        assert self._send(c.Confirm(counter=offer.counter, org_id=ORG)).answers[0].outcome == "admitted"
        return offer.counter

    def _admit(self, run_id: str, hold: int, expected: str, key: str = "free", customer: int | None = None) -> int:
        counter, run = next(self._counters), c.RunTerms(run_id, ttl=86_400)
        tags = {} if customer is None else {"customer": str(customer)}
        admit = c.Admit(counter=counter, org_id=ORG, key_id=key, run=run, tags=tags, quote=c.Quote(hold))
        [verdict] = self._send(admit).answers
        assert verdict.outcome == expected, verdict
        return counter

    def _settle(self, counter: int, cost: int) -> Output:
        return self._send(c.Settle(counter=counter, org_id=ORG, key_id="free", bill=c.Bill(cost)))

    def _change(self, kind: type[c.Change], **fields: object) -> None:
        assert not self._send(kind(counter=next(self._counters), org_id=ORG, actor="owner", **fields)).answers[0].error

    def _send(self, command: c.Command) -> Output:
        self._time += 1
        return self.ledger.apply(c.Commands("edge", 0, [command]), self._time)


Work = dict[str, tuple[Callable[[Crowd], None], int]]  # by name: the work, and how many commands that is
WORK: Work = {
    "admit and settle on an open run": (Crowd.serve, 2),
    "open a run, settle, finish": (Crowd.open_and_finish, 3),
    "settle, wake a run's waiter, confirm, queue": (Crowd.wake_at_run, 3),
    "the same in one long queue at a cap": (Crowd.wake_at_cap, 3),
    "queue and cancel": (Crowd.give_up, 2),
    "tick": (Crowd.tick, 1),
}
TAG_WORK: Work = {
    "tag values: admit and settle": (Crowd.serve_customer, 2),
    "tag values: change one's cap": (Crowd.cap_customer, 1),
}


def turn(crowd: Crowd, work: Callable[[Crowd], None]) -> float:
    start = time.process_time()
    for _ in range(TURN):
        work(crowd)
    crowd.checkpoint()
    return time.process_time() - start


@click.command(help=__doc__)
@click.option("--small", default=1000, show_default=True)
@click.option("--large", default=100_000, show_default=True)
@click.option("--turns", default=25, show_default=True, help="The median turn counts.")
def main(small: int, large: int, turns: int) -> None:
    base = Crowd(small, small)
    rows, worst = [], 0.0
    for works, sizes in (WORK, (large, small)), (TAG_WORK, (small, large)):
        crowds = base, Crowd(*sizes)
        gc.collect()
        for name, (work, commands) in works.items():
            times = zip(*([turn(crowd, work) for crowd in crowds] for _ in range(turns)), strict=True)
            few, many = (statistics.median(each) / (TURN * commands) * 1e6 for each in times)
            rows.append([name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}"])
            worst = max(worst, many / few)
    heads = ["Work", f"µs a command at {small:,}", f"at {large:,}", "Ratio"]
    print_table(heads, rows, right=heads[1:])
    sys.exit(worst > MOST)


if __name__ == "__main__":
    main()
