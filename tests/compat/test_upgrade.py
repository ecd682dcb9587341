"""A cluster of the last release under load is upgraded role by role, rolled back, upgraded again and adopted."""

import re
from collections import defaultdict
from dataclasses import replace

import pytest

from runbreaker.schemas.codec import EVENTS
from runbreaker.schemas.events import Events
from runbreaker.schemas.levels import LEVEL
from tests.faults.judge import CHECKS, nothing_served_without_admission
from tests.faults.on_kafka import OnKafka
from tests.faults.stage import fault
from tests.support.processes import RUNBREAKER, run
from tests.support.tools.release import LATEST

pytestmark = pytest.mark.timeout(1800)


class Upgrade(OnKafka):
    partitions = 2

    def __init__(self, folder, broker, release):
        super().__init__(folder, seed=1)
        self.broker, self.released = broker, str(release.program)
        self.released_lines = set()  # a released worker may log a traceback of aiokafka's as it stops
        self.released_lives = set()
        self._began = {}

    def set_up(self, stack, variables):
        patient = {"RUNBREAKER_SESSION_TIMEOUT_SECONDS": 20}  # nothing is killed here
        self._start_cluster(stack, self._make_cluster(stack, self.broker, variables | patient, program=self.released))

    @fault()
    def upgrade(self, rng):
        self.deployment.program = RUNBREAKER
        workers, edges = self.deployment.ledgers, self.edges
        assert "An adoption is due" in self.command(RUNBREAKER, "migrate")
        assert "a ledger worker at 127.0.0.1 is running" in self.refused_adoption()
        self.replace(RUNBREAKER, *workers)
        assert "a console at 127.0.0.1 is running" in self.refused_adoption()
        self.replace(RUNBREAKER, self.console, edges[0])
        assert re.search(r"the sender \w+ on \S+ wrote \d+ s ago", self.refused_adoption())
        self.replace(RUNBREAKER, edges[1])
        assert self.adoption_is_due()

        self.replace(self.released, *workers, self.console, *edges)
        self.command(self.released, "migrate")
        self.command(self.released, "verify", "--wait", 60)

        self.replace(RUNBREAKER, *edges, self.console, *workers)  # the order does not matter
        self.until(lambda: self.pause(3) or self.adoption().returncode == 0, "that the adoption is allowed")
        assert f"Level: {LEVEL}, the newest" in self.command(RUNBREAKER, "migrate")
        self.until(lambda: not self.adoption_is_due(), "that the console has heard of the adoption")
        self.pause(5)

    def replace(self, program, *processes):
        for process in processes:
            with self.supervisor.aside(process):
                self.terminate(process)
                if process.command[0] == self.released:
                    self.released_lives.add(process.pid)
                    lines = range(self._began.get(process.log, 0), process.output.count("\n"))
                    self.released_lines |= {(process.log, number) for number in lines}
                self._began[process.log] = process.output.count("\n")
                process.command[0] = program
            self.until(self.supervisor.all_ready, "that every process is ready")
        self.load.wait_until_served()

    def command(self, program, *arguments):
        result = run(*arguments, variables=self.deployment.variables, executable=program)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def adoption(self):
        return self.deployment.command("migrate", "--adopt")

    def refused_adoption(self):
        result = self.adoption()
        assert result.returncode == 1, result.stdout + result.stderr
        return result.stderr

    def adoption_is_due(self):
        return self.load.orgs[0].api("GET", "/me").json()["org"]["adoption_due"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, broker, releases):
    stage = Upgrade(tmp_path_factory.mktemp("upgrade"), broker, releases(LATEST))
    return stage, stage.play({"upgrade": 1})


def test_no_process_exits_by_itself(upgraded):
    stage, _ = upgraded
    assert stage.supervisor.unplanned == 0
    tracebacks = {
        (process.log, number)
        for process in stage.deployment.processes
        for number, line in enumerate(process.output.split("\n"))
        if "Traceback" in line
    }
    assert tracebacks - stage.released_lines == set()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_across_the_adoption(upgraded, check):
    """The auditor holds every run to its bound, and what the released workers decided to a replay by this code."""
    stage, evidence = upgraded
    if check is nothing_served_without_admission:  # under no limit, the release's edges did not ask
        asked = [each for each in evidence.attempts if each.limited or each.life not in stage.released_lives]
        evidence = replace(evidence, attempts=asked)
    assert list(check(evidence)) == []


def test_runs_were_served_and_tripped_at_both_levels(upgraded):
    kinds = defaultdict(set)
    for partition in upgraded[1].partitions:
        for value in partition.events:
            kinds[value[:10]] |= {receipt.kind for receipt in EVENTS.decode(value).receipts}
    for level in LATEST, LEVEL:
        assert kinds[EVENTS.encode(Events([], []), level)[:10]] >= {"served", "tripped", "charged"}
