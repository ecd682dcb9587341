"""Bugs to plant, to show that the auditor would catch them. Each changes a few words of one function.

`python -m tests.simulation.planted` notes a seed that shows each. The tests try that one first, which only saves time.
"""

import inspect
import json
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from runbreaker.ledger.calls import (
    admission,
    corrections,
    holds,
    learning,
    leases,
    limits,
    repeats,
    requests,
    settlement,
)
from runbreaker.ledger.caps import accounts, windows
from runbreaker.ledger.config import keys, objects
from runbreaker.ledger.runs import approvals, budgets, lifecycle, loops, opening, operations, tokens
from runbreaker.ledger.state import clock, expiring, partition, phases, waiting
from runbreaker.log import sender
from runbreaker.schemas import loop_rule
from tests.simulation.auditor import Violation
from tests.simulation.simulator import Simulation

LIKELY_SEEDS = Path(__file__).with_name("planted.json")


class Bug(NamedTuple):
    function: object
    right: str
    wrong: str
    caught_as: str

    def find(self, likely_seed=0):
        """The first seed on which the auditor catches it, if any."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            self._plant(monkeypatch)
            for seed in dict.fromkeys([likely_seed, *range(100)]):
                try:
                    Simulation(seed).run(2000)
                except Violation as violation:
                    if violation.rule == self.caught_as:
                        return seed
        return None

    def _plant(self, monkeypatch):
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
        lifecycle.review, "certain >= run.budget", "certain > run.budget", "no trip at the line"
    ),
    "a dead edge's holds trip a run": Bug(
        lifecycle.review, "run.spent - run.doubtful", "run.spent", "trip below the line"
    ),
    "children outlive a closed parent": Bug(limits.closed, "in path.runs", "in path.runs[:1]", "call on a closed run"),
    "a call that waited is not checked again": Bug(
        admission.confirm, "refusal := barred(state, path)", "refusal := None", "call on a closed run"
    ),
    "a repeated command counts twice": Bug(leases.claim, "lease.seen.add(counter)", "pass", "repeat had an effect"),
    "a dead edge's waiting calls are charged": Bug(
        phases.may_have_gone, '"detached"', '"detached", "offered"', "charged twice, or never admitted"
    ),
    "only the first waiter is woken": Bug(waiting.Waiting.park, "self.wake(left)", "pass", "waiter starved"),
    "an outage lapses leases": Bug(
        clock.advance, "min(time - head.now, MAX_AGEING)", "time - head.now", "hold lapsed early"
    ),
    "a call counts in the window of its settlement": Bug(
        accounts.post, "admitted_at < period.start", "False", "receipts do not sum to the cap"
    ),
    "windows ignore the time zone": Bug(
        windows.window_end, "zone(timezone)", 'zone("UTC")', "receipts do not sum to the cap"
    ),
    "a checkpoint misses a hold": Bug(
        phases.Calls._lease, "self.table.put(call.id, call)", "self.rows[call.id] = call", "replay differs"
    ),
    "a counter is called over before its settlement is logged": Bug(
        sender.Sender.end, "if on_logged is None:", "if channel.close(command.counter) is None:", "hold lapsed early"
    ),
    "a request that is given up is not cancelled": Bug(
        sender.Sender.withdraw,
        "self._cancel(pending)",
        "pending.channel.close(pending.command.counter)",
        "hold lapsed early",
    ),
    # Level 2
    "a leap of the log's clock is believed": Bug(
        clock._judge, "stamp - head.doubted_since < DOUBT", "False", "a leap of the clock was believed"
    ),
    "time stands still once the clock falls back": Bug(clock._follow, "max(half_step, 0)", "0", "time stood still"),
    "the adoption forgets approvals": Bug(
        approvals.date_all, '_keep(state, org_id, run_id, budget, "")', "pass", "approval forgotten"
    ),
    "an approval waits for ever": Bug(
        approvals._keep, "state.approvals_ending.put(name, ExpiringRow(0))", "pass", "approval never lapses"
    ),
    "a dead edge's estimates block for longer than they can be corrected": Bug(
        expiring.ExpiringTable._if_kept, "or self._lasting(row)", "", "correction refused"
    ),
    "a tool may hold more than a cap's whole limit": Bug(
        limits.decide, "hold > cap.limit", "False", "hold above a cap's whole limit"
    ),
    "a sub-run's large request trips its strict parent": Bug(
        limits._too_large_for, "state.head.level == 1", "True", "trip below the line"
    ),
    "a settled hold is a go-ahead when repeated": Bug(
        repeats._refusal, "first.call_id in state.calls.rows", "True", "go-ahead for a settled hold"
    ),
    "a repeated hold is a go-ahead on a closed run": Bug(
        repeats._refusal, "barred(state, path) or", "", "call on a closed run"
    ),
    "a charge cannot be corrected": Bug(
        holds.settle, 'call.kind == "charge" and level > 1', "False", "correction refused"
    ),
    "a live hold cannot be corrected": Bug(
        corrections.correct, "not calls.is_detached(call)", "True", "correction refused"
    ),
    "a correction counts on the day that it is made": Bug(
        holds.correct, "spent_at=booking.recorded_at", "spent_at=0", "correction on the wrong day"
    ),
    "a correction from the history misses the call's tags": Bug(
        corrections._recall, "in set(original.capped)", "in ()", "receipts do not sum to the cap"
    ),
    "a lost call is charged its hold, whatever its progress": Bug(
        holds.lapse, "call.estimate is not None", "False", "wrong cost of a lapse"
    ),
    "progress lowers what a lost strict call is charged": Bug(
        holds.note_progress, "call.output_limit is None", "True", "wrong cost of a lapse"
    ),
    "a stream past its hold does not enlarge it": Bug(
        holds.note_progress, "progress.hold > call.hold", "False", "hold left behind"
    ),
    "a dead edge is not announced": Bug(
        leases._lapse_calls, "state.head.level > 1", "False", "wrong news of a dead edge"
    ),
    "an unpriced model is announced every time": Bug(
        requests._refuse_unfit, "state.unpriced.get(name) is None", "True", "wrong event"
    ),
    "a learned hold goes by the cheapest call": Bug(
        learning.learned_hold, "max(usual.shares)", "min(usual.shares)", "wrong learned hold"
    ),
    "holds learn from errors": Bug(learning.learn, "and not bill.code", "", "wrong learned hold"),
    "any token is genuine": Bug(tokens.run_of, "token.hash in run.tokens", "True", "wrong right to ask"),
    "a token reaches other runs": Bug(
        opening.out_of_reach, "not tokens.reaches(request.token, run)", "False", "wrong right to ask"
    ),
    "a token reads other runs": Bug(
        operations.inspect, "tokens.reaches(command.token, run)", "True", "token reached too far"
    ),
    "a token outlives its run": Bug(requests._charge, "if command.token:", "if False:", "charged though refused"),
    "a developer's key reaches others' runs": Bug(
        opening.out_of_reach, "if member_id and", "if False and", "wrong right to ask"
    ),
    "a repeated action is a loop, whatever its result": Bug(loops._follow, "+ step.result", "", "loop without cause"),
    "a retry counts as a step": Bug(
        loops._follow,
        "return None\n",
        "each.steps += each.steps[-1:]\n            return each if each.steps else None\n",
        "loop without cause",
    ),
    "cycles go unnoticed": Bug(loop_rule.period_of, "range(2, LONGEST_PERIOD + 1)", "()", "loop not found"),
    "a header makes on_loop milder": Bug(loops.observe, "on_loop = max(", "on_loop = min(", "loop not found"),
    "max_calls lets one more through": Bug(
        limits.decide, "run.calls >= run.max_calls", "run.calls > run.max_calls", "call past max_calls"
    ),
    "a cancelled call counts towards max_calls": Bug(holds.release, "run.calls -= 1", "pass", "wrong row"),
    "a raise passes the parent's budget": Bug(approvals._obstacle, "budget > limit[0]", "False", "wrong raise"),
    "a sub-run stays cut when its parent is raised": Bug(
        budgets.follow, "parent.followers.append(run.id)", "pass", "approval or raise without effect"
    ),
    "an approval claims an effect that it did not have": Bug(
        approvals._effect_on, "if budget > run.budget:", "if True:", "wrong effect of an approval"
    ),
    "a paused run serves calls": Bug(limits.decide, "if pause and pause.run:", "if False:", "call on a paused run"),
    "a raise leaves a run paused": Bug(lifecycle.review, "run.paused_at and", "False and", "paused with room"),
    "a tag's cap is not held": Bug(
        partition.State.choose_accounts, "value and name in rules", "False", "receipts do not sum to the cap"
    ),
    "one value at its cap holds up the others": Bug(waiting._lane_name, "call.level > 1", "False", "waiter starved"),
    "a call changes its run's capped tag": Bug(
        opening.tags_under, "if org.tag_rules else", "if False else", "wrong tags"
    ),
    "a required tag may be left out": Bug(
        requests._refuse_unfit, "elif missing and", "elif False and", "wrong right to ask"
    ),
    "a key works after it expires": Bug(
        limits.key_barred, "key.entry.works_at(state.head.now)", "not key.entry.revoked_at", "wrong right to ask"
    ),
    "a rotated secret has no end": Bug(keys.rotate, "command.grace * 1000", "10**12", "wrong key"),
    "a batch need not fit whole": Bug(limits._decide_batch, "run.held + hold", "run.held", "admitted without room"),
    "a settled batch stays listed": Bug(
        settlement._settle_response,
        "state.drop_batch(command.org_id, command.response_id)",
        "pass",
        "batch polled for ever",
    ),
    "a deleted file stays owned": Bug(objects.own, "state.owned_for_a_time.delete(name)", "pass", "wrong owner"),
    "a run shrinks under an open parent": Bug(
        operations.shrink, "in state.lineage(run)", "in [run]", "receipts do not sum to the run"
    ),
}


if __name__ == "__main__":
    LIKELY_SEEDS.write_text(json.dumps({name: bug.find() for name, bug in BUGS.items()}, indent=2) + "\n")
