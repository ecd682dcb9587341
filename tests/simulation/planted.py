"""Bugs to plant in the ledger, to show that the auditor would catch them. Each changes a few words of one function."""

import inspect
import textwrap
from typing import NamedTuple

from runbreaker.ledger import admission, calls, caps, leases, limits, machine, runs, waiting, windows


class Bug(NamedTuple):
    function: object
    right: str
    wrong: str
    caught_as: str

    def plant(self, monkeypatch):
        source = textwrap.dedent(inspect.getsource(self.function))
        assert source.count(self.right) == 1, f"{self.function.__qualname__} has changed; plant this bug afresh"
        names = dict(self.function.__globals__)
        exec(source.replace(self.right, self.wrong), names)
        monkeypatch.setattr(self.function, "__code__", names[self.function.__name__].__code__)


BUGS = {
    "holds are left out of a run's room": Bug(
        limits.decide, "run.spent + run.held + needed", "run.spent + needed", "admitted without room"
    ),
    "strict forgets the call's own hold": Bug(
        limits.decide, 'hold if strict and run.mode == "strict" else 1', "1", "admitted without room"
    ),
    "a run at exactly its line stays open": Bug(
        runs.review, "certain >= run.budget", "certain > run.budget", "no trip at the line"
    ),
    "a dead edge's holds trip a run": Bug(runs.review, "run.spent - run.doubtful", "run.spent", "trip below the line"),
    "children outlive a closed parent": Bug(limits.barred, "in path.runs", "in path.runs[:1]", "call on a closed run"),
    "a call that waited is not checked again": Bug(
        admission.confirm, "refusal := barred(path)", "refusal := None", "call on a closed run"
    ),
    "a repeated command counts twice": Bug(leases.claim, "lease.seen.add(counter)", "pass", "repeat had an effect"),
    "a dead edge's waiting calls are charged": Bug(
        calls.may_have_gone, '"detached"', '"detached", "offered"', "charged twice, or never admitted"
    ),
    "only the first waiter is woken": Bug(waiting.Waiting.park, "self.wake(left)", "pass", "waiter starved"),
    "an outage lapses leases": Bug(
        machine.Ledger.apply, "min(time - head.now, MAX_AGEING)", "time - head.now", "hold lapsed early"
    ),
    "a call counts in the window of its settlement": Bug(
        caps.post, "admitted_at < period.start", "False", "receipts do not sum to the cap"
    ),
    "windows ignore the time zone": Bug(
        windows.window_end, "zone(timezone)", 'zone("UTC")', "receipts do not sum to the cap"
    ),
    "a checkpoint misses a hold": Bug(
        calls.Calls._lease, "self.table.put(call.id, call)", "self.rows[call.id] = call", "replay differs"
    ),
}
