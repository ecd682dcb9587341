"""The sender under a ledger that is away or behind, in simulated time."""

from collections import Counter, deque
from concurrent.futures import Future

import pytest

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.sender import Limits, Sender, TooManyWaitingError
from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Done, Verdict

STEP = 0.05


class SlowLedger:
    """Works through `rate` commands a second, whatever they are, and gives each request `outcome`."""

    def __init__(self, ledger_wait=2.0, max_waiting=10_000, rate=320, outcome="refused"):
        self.now, self.rate, self.outcome = 1.0, rate, outcome
        self.sender = Sender(1, lambda: self.now, Limits(ledger_wait, max_waiting))
        self.seen = Counter()
        self._log = deque()

    def request(self, org="org", key="key", run="run"):
        result = Future()
        result.pending = self.sender.request(c.Check(org_id=org, key_id=key, run=c.RunTerms(run)), result)
        return result

    def run(self, seconds, each_step=lambda: None):
        outbox = self.sender.channels[0].outbox
        for _ in range(round(seconds / STEP)):
            self.now += STEP
            each_step()
            self.sender.expire()
            self.sender.beat()
            while outgoing := outbox.take():
                self._log += [command for command, _ in outgoing]
                outbox.logged(outgoing)
            for _ in range(min(len(self._log), round(self.rate * STEP))):
                self._answer(self._log.popleft())

    def _answer(self, command):
        self.seen[type(command)] += 1
        if type(command) is c.Heartbeat:
            self.sender.hear(0, [Done(0)])
        elif type(command) is c.Check:
            self.sender.hear(0, [Verdict(command.counter, self.outcome, wait_seconds=300)])


@pytest.mark.parametrize("healthy", [{"org": "other"}, {"key": "other"}, {"run": "other"}])
def test_thousands_of_loops_on_one_run_shut_nobody_else_out(healthy):
    ledger, results = SlowLedger(), []
    loops = [ledger.request() for _ in range(3000)]

    def each_step():
        results.append(ledger.request(**healthy))
        loops[:] = [ledger.request() if result.done() else result for result in loops]

    ledger.run(10, each_step)
    assert all(result.done() and not result.exception() for result in results[:-20])  # all but the last second's
    assert ledger.seen[c.Cancel] == 0


def test_what_is_shed_says_why_and_never_reaches_the_ledger():
    ledger = SlowLedger()
    results = [ledger.request() for _ in range(3000)]
    ledger.run(2.2)
    errors = [result.exception(0) for result in results]
    assert {str(error) for error in errors if error} == {
        "the ledger is behind, and this call's turn did not come in time"
    }
    assert errors.count(None) == ledger.seen[c.Check] > 400


@pytest.mark.parametrize(("ledger_wait", "served"), [(2, False), (15, True)])
def test_requests_wait_through_a_failover_for_as_long_as_is_set(ledger_wait, served):
    ledger = SlowLedger(ledger_wait, rate=0, outcome="admitted")
    results = [ledger.request() for _ in range(1000)]
    ledger.run(7)
    ledger.rate = 320
    ledger.run(5)
    assert {type(result.exception(0)) for result in results} == {type(None) if served else LogUnavailableError}


@pytest.mark.parametrize(("ledger_wait", "kept"), [(2, False), (15, True)])
def test_a_queued_request_keeps_its_place_through_a_failover_likewise(ledger_wait, kept):
    ledger = SlowLedger(ledger_wait, outcome="queued")
    result = ledger.request()
    ledger.run(1)
    ledger.rate = 0
    ledger.run(7)
    assert (result.done(), ledger.sender.waiting) == (not kept, kept)


def test_a_caller_who_leaves_before_its_turn_costs_the_ledger_nothing():
    ledger = SlowLedger()
    results = [ledger.request() for _ in range(200)]
    for result in results[128:]:
        ledger.sender.withdraw(result.pending)
    ledger.run(2)
    assert (ledger.seen[c.Check], ledger.seen[c.Cancel], ledger.sender.idle) == (128, 0, True)


def test_when_too_many_wait_the_key_with_the_most_gives_way():
    ledger = SlowLedger(max_waiting=10, outcome="queued")
    crowd = [ledger.request() for _ in range(12)]
    others = [ledger.request(org="other"), ledger.request(key="other")]
    ledger.run(1)
    assert [result.done() for result in crowd + others] == [False] * 8 + [True] * 4 + [False] * 2
    assert type(crowd[-1].exception()) is TooManyWaitingError
    assert ledger.seen[c.Cancel] == 4


def stream_asked(ledger):
    result = Future()
    ledger.sender.request(c.Admit(org_id="org", key_id="key", quote=c.Quote(1), stream=True), result)
    return result


COVER, CUT = Verdict(1, "admitted", hold=5), Verdict(1, "refused", code="budget_exceeded", cut=True)


@pytest.mark.parametrize("ended", [False, True])
def test_a_watched_stream_hears_its_verdicts_until_it_is_cut_or_ends(ended):
    ledger, heard = SlowLedger(), []
    stream_asked(ledger)
    ledger.sender.hear(0, [Verdict(1, "admitted")])
    ledger.sender.watch("org", 1, heard.append)
    ledger.sender.hear(0, [Verdict(1, "queued"), COVER])
    if ended:
        ledger.sender.end(c.Cancel(counter=1, org_id="org"))
    ledger.sender.hear(0, [CUT, CUT, COVER])
    assert heard == ([COVER] if ended else [COVER, CUT])
    ledger.now += 3
    assert ledger.sender.silent_for("org") == 3


def test_a_stream_that_hears_of_its_cut_before_its_admission_is_cancelled():
    ledger = SlowLedger()
    result = stream_asked(ledger)
    ledger.sender.hear(0, [CUT])
    ledger.run(1)
    assert (result.result(), ledger.seen[c.Cancel]) == (CUT, 1)
