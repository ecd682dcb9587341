"""What any deployment under fault has: rounds of overlapping faults, a recovery after each, and the evidence."""

import json
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from decimal import Decimal

from tests.faults.evidence import Billed, Evidence
from tests.faults.judge import CHECKS
from tests.faults.load import Load
from tests.support.processes import eventually
from tests.support.standins.provider import StandIn

RECOVERY_SECONDS = 180
PAST_THE_LEASE = 36  # seconds


class AbortedError(Exception):
    """The stage is being taken down."""


def fault(*needs):
    """Marks a method that takes a Random, does harm and undoes it. Faults that need the same thing never overlap."""

    def mark(method):
        method.needs = set(needs)
        return method

    return mark


class Stage:
    """A subclass gives its faults, and:

    set_up(stack, variables)  sets `deployment`, `edges` (processes), `supervisor`, and perhaps `disk`
    read_log(orgs)            the partitions, the replies and the published events
    """

    most_at_once = 3
    max_wait = 3  # the policy's, in seconds
    ledger_wait = 2  # far below the default, so that short outages outlast it
    checks = CHECKS

    def __init__(self, folder, seed, report=print):
        self.folder, self.seed, self.report = folder, seed, report
        self.injected, self.recoveries = Counter(), []
        self.killed, self.frozen = set(), set()
        self.disk, self.left_out = None, set()
        self.aborting = threading.Event()

    def play(self, faults):
        """Inject the named faults, so many of each, and return the Evidence. AssertionError: it did not recover."""
        self.folder.mkdir(parents=True, exist_ok=True)
        rng, provider = random.Random(self.seed), StandIn().start()
        with ExitStack() as stack:
            stack.callback(provider.stop)
            self.set_up(stack, provider.environment() | {"RUNBREAKER_LEDGER_WAIT_SECONDS": self.ledger_wait})
            if self.disk and not self.disk.can_lose_power:
                self.left_out = {name for name in faults if name.startswith("power_cut")}
                self.report(f"LEFT OUT: {self.left_out}, which need the right to mount a disk")
                faults = {name: count for name, count in faults.items() if name not in self.left_out}
            self.load = Load(self.deployment, self.edges, self.partitions, self.seed, self.aborting, self.max_wait)
            with self.load, ThreadPoolExecutor(self.most_at_once) as threads, self._taken_down_at_the_end():
                self.pause(2)
                for names in self._rounds(rng, faults):
                    self._play_round(threads, names, rng)
                self.load.end()
                return self._gather(provider)

    def pause(self, seconds):
        if self.aborting.wait(seconds):
            raise AbortedError

    def until(self, check, what):
        eventually(lambda: self.pause(0) or check(), RECOVERY_SECONDS, what)

    def kill(self, process):
        self.killed.add(process.pid)
        process.kill()

    def terminate(self, process, statuses=(0,)):
        process.signal(signal.SIGTERM)
        self.until(lambda: not process.running, f"that {process.log.stem} exits on SIGTERM")
        status = process.popen.returncode
        assert status in statuses, f"{process.log.stem} exited with {status} on SIGTERM:\n{process.output[-2000:]}"

    def freeze(self, process, while_frozen):
        self.frozen.add(process.pid)
        process.signal(signal.SIGSTOP)
        while_frozen()
        process.signal(signal.SIGCONT)

    @contextmanager
    def _taken_down_at_the_end(self):
        """First of all, so that no thread is left waiting for a process."""
        try:
            yield
        finally:
            self.aborting.set()
            self.supervisor.__exit__()

    def _rounds(self, rng, faults):
        waiting = list(Counter(faults).elements())
        rng.shuffle(waiting)
        while waiting:
            names, needed = [], set()
            for name in list(waiting):
                if len(names) < self.most_at_once and needed.isdisjoint(needs := getattr(self, name).needs):
                    names.append(name)
                    needed |= needs
                    waiting.remove(name)
            yield names

    def _play_round(self, threads, names, rng):
        began = time.monotonic()
        harms = [threads.submit(self._inject, name, random.Random(rng.random())) for name in names]
        try:
            for harm in wait(harms, return_when=FIRST_EXCEPTION).done:
                harm.result()
            ended = time.monotonic()
            self.until(self.supervisor.all_ready, "that every process is ready")
            self.load.wait_until_served()
        except AssertionError as error:
            raise AssertionError(f"with {', '.join(names)}: {error}") from error
        self.injected.update(names)
        self.recoveries.append(time.monotonic() - ended)
        self.report(f"{', '.join(names)}: {ended - began:.0f} s, whole again {self.recoveries[-1]:.1f} s later")

    def _inject(self, name, rng):
        self.pause(rng.uniform(0.3, 1.5))
        getattr(self, name)(rng)

    def _gather(self, provider):
        verified = self.deployment.command("verify", "--wait", 60)
        partitions, replies, published = self.read_log(self.load.orgs)
        bill = defaultdict(list, self.load.caller.tool_bill)
        for seen in provider.requests:
            bill[seen.tag].append(Billed(seen.at, seen.cost))
        return Evidence(
            attempts=self.load.caller.attempts,
            bill=dict(bill),
            healthy=self.load.healthy,
            revoked=self.load.revoked,
            killed=self.killed,
            frozen=self.frozen,
            ledger_wait=self.ledger_wait,
            partitions=partitions,
            replies=replies,
            published=published,
            verified=(verified.returncode, verified.stdout + verified.stderr),
            history=self._sum_history(),
        )

    def _sum_history(self):
        summed = self.deployment.command("sql", "--json", "SELECT count() AS n, sum(cost_usd) AS usd FROM receipts")
        assert summed.returncode == 0, summed.stderr
        [row] = json.loads(summed.stdout, parse_float=Decimal)
        return int(row["n"]), int(Decimal(row["usd"]) * 10**9)
