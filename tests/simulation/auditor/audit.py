"""Follows one partition, a command at a time, and hands each thing that the ledger did to the rule that judges it."""

import hashlib
import heapq
from collections import Counter
from dataclasses import dataclass

import msgspec

from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Report, Verdict
from runbreaker.schemas.fields import call_id_of
from tests.simulation.auditor import announcements, money, runs, standing, verdicts
from tests.simulation.auditor.books import SECOND, Account, Call, Org, require
from tests.simulation.auditor.leases import MOST_AGING, Lease

ENDINGS = (c.Settle, c.Cancel, c.Defer)
MASS = 500  # receipts from one passing of time, after which the ledger may leave the rest to the next record
_canonical = msgspec.json.Encoder(order="deterministic").encode


@dataclass(slots=True)
class Step:
    """One command's audit. `age` is the clock that skips outages."""

    now: int
    age: int
    seen: Counter
    command: object
    verdicts: dict
    noted: dict  # the calls with a receipt of a refusal, real or shadow
    touched: list
    fresh: bool = False
    asking: Call | None = None
    owed: tuple | None = None  # a call and its bill, until the receipt is read
    raised: tuple | None = None  # a run and the budget that an approval gives it, likewise


class Auditor:
    """`observe` raises Violation at the first thing that is wrong. `seen` counts what has been observed."""

    def __init__(self):
        self.orgs = {}
        self.seen = Counter()
        self._now = self._age = self._minute = self._swept_at = 0
        self._behind = False
        self._leases = {}
        self._expiries = []

    def observe(self, time, sender, command, answers, receipts, rows=()):
        """One command and all that it caused. `answers` are pairs of a sender and an answer.

        Each record begins with a Tick of its own, for what the passing of time caused.
        """
        self._pass_time(time)
        step, answer = Step(self._now, self._age, self.seen, command, {}, {}, []), None
        for to, each in answers:
            if type(each) is Verdict:
                step.verdicts[call_id_of(to, each.counter)] = each
            else:
                answer = each
        if type(command) is c.Tick:
            org, self._behind = None, len(receipts) >= MASS
        else:
            org = self._follow(step, sender, command, answer)
        if receipts and not step.fresh:
            require(type(command) in (*ENDINGS, c.Tick, c.Confirm, c.Heartbeat), "repeat had an effect", *receipts)
        for receipt in receipts:
            self._read(step, receipt)
        require(step.owed is None, "spend without a receipt", step.owed)
        require(step.raised is None, "approval without effect", step.raised, command)
        if org and type(command) is c.Confirm:
            verdicts.follow_confirm(step, org, org.calls.get(call_id_of(sender, command.counter)))
        for each in self.orgs.values():
            if each.waiters and (each.changed or not each.waiters.keys().isdisjoint(step.verdicts)):
                verdicts.follow_waiters(step, each)
            each.changed = False
        if step.asking:
            verdicts.follow_request(step, org, step.asking)
        verdicts.follow_the_rest(step, org)
        for run in step.touched:
            standing.judge_run(run)
        for row in rows:
            standing.judge_row(self.orgs[row.org_id], row)
        if type(answer) is Report and type(command) is c.Inspect:
            standing.judge_report(org, answer)
        if not self._behind:
            self._judge_deadlines()

    def observe_rejection(self, receipts):
        """A record that was no command."""
        require([receipt.kind for receipt in receipts] == ["rejected"], "poison had an effect", receipts)
        self._link(receipts[0])

    def finish(self):
        """Call once every call has ended or had the time to lapse."""
        for org in self.orgs.values():
            for call in org.calls.values():
                require(call.state == "booked" or call.forsaken, "hold left behind", call)

    def next_expiry(self):
        """The time by which the ledger must act even if no command comes."""
        while self._expiries:
            time, org_id, run_id = self._expiries[0]
            run = self.orgs[org_id].runs[run_id]
            if run.state == "open" and "run.expired" not in run.announced:
                return time
            heapq.heappop(self._expiries)
        return None

    def _pass_time(self, time):
        if time > self._now:
            self._age += min(time - self._now, MOST_AGING)
            self._now = time
            if time // (60 * SECOND) != self._minute:
                self._minute = time // (60 * SECOND)
                for org in self.orgs.values():
                    org.turn_windows(time)

    def _judge_deadlines(self):
        if self._expiries and self._expiries[0][0] <= self._now:
            due = self.next_expiry()
            require(due is None or due > self._now, "run did not expire", self._expiries[:1])
        if self._age >= self._swept_at + SECOND:
            self._swept_at = self._age
            for org in self.orgs.values():
                standing.judge_deadlines(org, self._leases, self._now, self._age)

    def _follow(self, step, sender, command, answer):
        """Note what the command should bring about. Returns its organization."""
        kind = type(command)
        self.seen[kind.__name__] += 1
        if kind is c.AdoptRules:
            return None
        lease = self._leases.get(sender) or self._leases.setdefault(sender, Lease(self._age))
        lease.heard_at = self._age
        if kind is c.Heartbeat:
            lease.renew(command, self._age)
            return None
        org, call_id = self.orgs.get(command.org_id), call_id_of(sender, command.counter)
        step.fresh = kind not in (c.Confirm, c.Defer) and lease.is_new(command.counter)
        if step.fresh and kind is c.CreateOrg and not answer.error:
            require(org is None, "organization made twice", command)
            org = self.orgs[command.org_id] = Org(command.org_id)
            org.turn_windows(self._now)
        if org is None or kind is c.Confirm:
            return org
        if kind in ENDINGS:
            if step.fresh and kind is c.Settle and command.key_id in org.keys:  # it overtook a started call's Admit
                request = c.Admit(org_id=org.id, key_id=command.key_id, tags=command.tags, quote=c.Quote(0))
                org.place(Call(call_id, sender, request, org.keys[command.key_id]), 0, "held")
            money.follow(step, org, org.calls.get(call_id), None)
        elif not step.fresh:
            self.seen["repeat"] += 1
        elif isinstance(command, c.Request):
            self._begin(step, org, Call(call_id, sender, command, org.keys.get(command.key_id)))
        elif kind is c.SettleHold:
            call = org.calls.get(command.hold_id)
            mine = call if call and call.request.key_id == command.key_id else None
            money.follow(step, org, mine or org.deferred.get(command.response_id), answer)
        elif kind is c.Correct:
            money.follow(step, org, org.calls.get(command.call_id), answer)
        else:
            require(answer, "no answer", command)
            if not getattr(answer, "error", ""):
                self._change(step, org, command)
        return org

    def _begin(self, step, org, call):
        request = call.request
        if type(request) is c.Admit and request.started:
            if call.key:
                org.place(call, request.quote.estimate, "held")
            return
        step.asking = call
        run = org.runs.get(request.run.id)
        if run and call.key and not call.key.revoked:
            call.chain = run.chain
            step.touched.append(run)
            if org.first_with_key(call, self._now) is None:
                runs.tighten(org, call)

    def _change(self, step, org, command):
        match command:
            case c.CreateKey():
                org.keys[command.key.id] = Account("key", command.key.tags)
            case c.RevokeKey():
                org.keys[command.key_id].revoked = True
            case c.SetCap():
                caps = (org.keys[command.key_id] if command.key_id else org.account).caps
                caps.pop(command.window, None)
                if command.cap:
                    caps[command.window] = command.cap
            case c.SetPolicy():
                for name in command.fields:
                    setattr(org.policy, name, getattr(command.policy, name))
                org.rename_windows(self._now)
            case c.Approve():
                step.raised = runs.approve(org, command)
            case _:
                return
        org.changed = True

    def _link(self, receipt):
        """Add the receipt to its organization's chain, and return that organization."""
        self.seen[f"{receipt.kind} receipt" + " (estimate)" * receipt.estimated] += 1
        org = self.orgs.get(receipt.org_id)
        if org is None:
            require(receipt.kind == "rejected", "receipt for an unknown organization", receipt)
            org = self.orgs[receipt.org_id] = Org(receipt.org_id)
        body = _canonical(msgspec.structs.replace(receipt, hash=""))
        org.seq, org.hash = org.seq + 1, hashlib.sha256(org.hash.encode() + body).hexdigest()
        require((receipt.seq, receipt.hash) == (org.seq, org.hash), "broken chain", receipt)
        return org

    def _read(self, step, receipt):
        org, kind = self._link(receipt), receipt.kind
        require(receipt.recorded_at == self._now, "wrong time", self._now, receipt)
        if kind in ("served", "charged", "corrected"):
            money.read(step, org, self._leases, receipt)
        else:
            require(not receipt.cost, "money on a receipt that is no spend", receipt)
            if kind in ("refused", "would_refuse"):
                step.noted[receipt.call_id] = kind, receipt.code
            elif kind == "cancelled" and (call := org.calls.get(receipt.call_id)):
                require(call.state in ("queued", "offered"), "a call that went ahead lapsed free", call, receipt)
                org.release(call)
            else:
                runs.read(step, org, receipt)
        run = org.runs.get(receipt.run_id)
        announcements.judge_receipt(org, run, receipt)
        if run:
            figures = receipt.run_spent, receipt.run_budget
            require(figures == (run.spent, run.budget), "receipts do not sum to the run", run, receipt)
            step.touched += run.chain
            if kind == "opened":
                heapq.heappush(self._expiries, (run.expires_at, org.id, run.id))
