"""The faults of `runbreaker up`."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing, suppress

import httpx
from msgspec import msgpack

from runbreaker.ledger.machine import Ledger
from runbreaker.log.embedded.file import FILE_NAME, LedgerFile
from runbreaker.schemas.answers import Answers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, EVENTS
from runbreaker.schemas.events import Events
from tests.faults.disk import children_of, small_disk
from tests.faults.evidence import Partition
from tests.faults.stage import Stage, fault
from tests.faults.supervisor import Supervisor
from tests.support.deployment import http
from tests.support.embedded import Embedded
from tests.support.memory_store import MemoryStore
from tests.support.tools.clocks import SteppedClock

# `up` deletes commands at each checkpoint. This keeps a copy for the auditor, in the transaction that writes each.
_KEEP_COMMANDS = """
    CREATE TABLE kept (offset INTEGER PRIMARY KEY, time, record);
    CREATE TRIGGER keep AFTER INSERT ON commands BEGIN INSERT INTO kept VALUES (new.offset, new.time, new.record); END;
"""


class OnUp(Stage):
    partitions = 1

    def set_up(self, stack, variables):
        self.clock = SteppedClock(self.folder, lazy=True)
        up = Embedded(self.folder, variables | self.clock.variables)
        self.disk = stack.enter_context(small_disk(up.data))
        self.report(f"a full disk is {self.disk.name}")
        LedgerFile(up.data).close()
        with closing(sqlite3.connect(up.data / FILE_NAME)) as file:
            file.executescript(_KEEP_COMMANDS)
        self.deployment, self.up = stack.enter_context(up), up.process
        self.edges = [self.up]
        self.supervisor = stack.enter_context(Supervisor([self.up]))

    def read_log(self, orgs):
        """Its answers never leave the process, so those of a replay stand for them."""
        copy = self.folder / "copy"
        copy.mkdir()
        with closing(sqlite3.connect(self.deployment.data / FILE_NAME)) as live:
            live.execute("VACUUM INTO ?", (str(copy / FILE_NAME),))
        with closing(sqlite3.connect(copy / FILE_NAME)) as file:
            file.executescript("DROP TRIGGER keep; INSERT OR REPLACE INTO commands SELECT * FROM kept;")
            events = [msgpack.decode(row[0], type=Events) for row in file.execute("SELECT record FROM events")]
        with closing(LedgerFile(copy)) as file:
            log = [(time, record) for _, time, record in file.commands()]
        partition = Partition([(time, COMMANDS.encode(record)) for time, record in log], [*map(EVENTS.encode, events)])
        return [partition], list(_replies(log)), [event for org in orgs for event in self._subscribe(org)]

    @fault("up")
    def kill_up(self, rng):
        with self.supervisor.aside(self.up):
            self.kill(self.up)

    @fault("up", "console")
    def terminate_up(self, rng):
        with self.supervisor.aside(self.up):
            self.terminate(self.up)

    @fault("up", "console")
    def kill_ups_console(self, rng):
        [child] = children_of(self.up.pid)
        os.kill(child, signal.SIGKILL)
        self.until(lambda: not self.up.ready(), "that the console is gone")

    @fault("up", "console")
    def power_cut(self, rng):
        with self.supervisor.aside(self.up):
            for child in children_of(self.up.pid):
                os.kill(child, signal.SIGKILL)
            self.kill(self.up)
            self.disk.cut_power()

    @fault("up")
    def full_disk(self, rng):
        self._fill_until_refused(rng)
        self.disk.free(self.up.pid)

    @fault("up")
    def kill_up_on_a_full_disk(self, rng):
        self._fill_until_refused(rng)
        with self.supervisor.aside(self.up):
            self.kill(self.up)
        self._keep_full(rng.uniform(2, 4))
        self.disk.free(self.up.pid)

    @fault("up", "console")
    def step_ups_clock(self, rng):
        self.clock.set_ahead(rng.choice((8, -8)) * 3600)
        self.pause(rng.uniform(2, 5))
        self.clock.set_ahead(0)
        self.pause(1)  # until it has noticed: a process that starts on a wrong clock has to believe it

    def _fill_until_refused(self, rng):
        attempts = self.load.caller.attempts
        first = len(attempts)

        def refused():
            self.disk.fill(self.up.pid)
            return any(each.status == 503 and each.ended - each.began >= self.ledger_wait for each in attempts[first:])

        self.until(refused, "that a full disk makes the ledger refuse calls")
        self._keep_full(rng.uniform(0, 2))

    def _keep_full(self, seconds):
        """The history's merges free some space now and then."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.disk.fill(self.up.pid)
            self.pause(0.05)

    def _subscribe(self, org):
        """Every event, by SSE. The stream has no end, so a silence stands for it."""
        url, headers = f"{self.deployment.console}/api/v1/events?after=0", {"Authorization": f"Bearer {org.token}"}
        with suppress(httpx.ReadTimeout), http.stream("GET", url, headers=headers, timeout=5) as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    event = json.loads(line.removeprefix("data:"))
                    yield org.id, event["data"]["seq"], event["type"], event["data"]["run_id"] or ""


def _replies(log):
    ledger = Ledger(MemoryStore())
    for moment, record in log:
        output = ledger.apply(record, moment)
        for (sender, _), answers in [((record.sender, 0), output.answers), *output.others.items()]:
            yield moment, sender.encode(), ANSWERS.encode(Answers(0, answers))
