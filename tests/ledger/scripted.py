"""One organization with two keys, on a ledger that is restored from its checkpoint before every record.

A second ledger, never restored and watched by the auditor, must give the same bytes.
"""

from datetime import datetime
from decimal import Decimal
from itertools import count

import msgspec

from runbreaker.ledger.machine import Ledger
from runbreaker.log.directory import Directory
from runbreaker.schemas import commands as c
from runbreaker.schemas.directory import Cap, KeyEntry, MemberEntry, Policy
from runbreaker.schemas.levels import LEVEL
from runbreaker.schemas.money import DOLLAR
from tests.simulation.witness import Witness
from tests.support.memory_store import MemoryStore

ORG = "acme"
DAY = 86_400


def usd(dollars):
    return int(Decimal(str(dollars)) * DOLLAR)


def moment(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def run(id="r", budget=1, **terms):
    return c.RunTerms(id, None if budget is None else usd(budget), **terms)


def why(verdict):
    """A verdict in a few words, such as `budget_exceeded key day`."""
    return " ".join(filter(None, [verdict.code or verdict.outcome, verdict.scope, verdict.window]))


class ScriptedLedger:
    def __init__(self, start="2026-06-10T10:00Z", level=LEVEL):
        self.time = moment(start)
        self.store = MemoryStore()
        self.receipts = []
        self.latest = {}  # the last answer to each counter
        self._witness = Witness()
        self._counters = count(1)
        self.directory = Directory()
        self.warnings = []
        self.clock = 0  # what writers' own clocks say, if anything
        self.adopt(level)
        self.change(c.CreateOrg, name="Acme", owner=MemberEntry(ORG, "ada", "Ada", "owner", "ada's"))
        for key in "k", "other":
            self.change(c.CreateKey, key=KeyEntry(ORG, key, key, key))

    def send(self, *commands, sender="edge"):
        record, ledger = c.Commands(sender, 0, list(commands), self.clock), Ledger(self.store)
        output = ledger.apply(record, self.time)
        assert msgspec.msgpack.encode(output) == msgspec.msgpack.encode(self._witness.apply(record, self.time))
        self.store.write(ledger.checkpoint().rows)
        self.receipts += output.receipts
        self.warnings += output.warnings
        for row in output.directory:
            self.directory.apply(*row)
        for answers in output.answers, *output.others.values():
            self.latest |= {answer.counter: answer for answer in answers}
        return output

    def adopt(self, level=LEVEL):
        self.send(c.AdoptRules(level), sender="ledger")

    def command(self, kind, **fields):
        return kind(counter=next(self._counters), org_id=ORG, **fields)

    def ask(self, kind, sender="edge", **fields):
        command = self.command(kind, **fields)
        self.send(command, sender=sender)
        return self.latest.get(command.counter)

    def change(self, kind, **fields):
        return self.ask(kind, sender="console", actor="ada", **fields)

    def policy(self, **fields):
        return self.change(c.SetPolicy, policy=Policy(**fields), fields=list(fields))

    def cap(self, window, limit, key="k", **fields):
        return self.change(c.SetCap, key_id=key, window=window, cap=Cap(window, usd(limit), **fields))

    def admit(self, terms=None, hold=0.01, key="k", quote=None, **fields):
        quote = quote or c.Quote(usd(hold), usd(hold))
        return self.ask(c.Admit, key_id=key, run=terms or c.RunTerms(), quote=quote, **fields)

    def settle(self, verdict, cost, sender="edge", **bill):
        self.send(
            c.Settle(counter=verdict.counter, org_id=ORG, key_id="k", bill=c.Bill(usd(cost), **bill)), sender=sender
        )

    def follow(self, kind, verdict, **fields):
        """Confirm, cancel or defer a request, and return its latest answer."""
        self.send(kind(counter=verdict.counter, org_id=ORG, **fields))
        return self.now_of(verdict)

    def call(self, terms=None, cost=0.01, **fields):
        """A whole call, if it is admitted."""
        verdict = self.admit(terms, cost, **fields)
        if verdict.outcome == "admitted":
            self.settle(verdict, cost)
        return verdict

    def spend(self, kind, amount, terms=None, key="k", **fields):
        return self.ask(kind, key_id=key, run=terms or run(), amount=usd(amount), **fields)

    def now_of(self, verdict):
        return self.latest[verdict.counter]

    def wait(self, seconds):
        """With a tick each second, as a worker appends them while anything is held."""
        for _ in range(seconds):
            self.jump(1)

    def jump(self, seconds):
        self.time += seconds * 1000
        return self.send(c.Tick(), sender="ledger")

    def next_due(self):
        return Ledger(self.store).next_due()

    def at(self, text):
        self.time = moment(text)
        self.jump(0)

    def row(self, run_id="r"):
        return self.ask(c.Inspect, sender="console", run_ids=[run_id]).runs[0]

    def caps(self, key="k"):
        return self.ask(c.Inspect, sender="console", key_ids=[key]).caps

    def key(self, key_id, **fields):
        return self.change(c.CreateKey, key=KeyEntry(ORG, key_id, key_id, key_id, **fields))

    def tag_cap(self, tag, limit, value="", window="day", **fields):
        cap = None if limit is None else Cap(window, usd(limit), **fields)
        return self.change(c.SetCap, tag=tag, value=value, window=window, cap=cap)

    def of_kind(self, *kinds):
        return [receipt for receipt in self.receipts if receipt.kind in kinds]

    def events(self):
        return [receipt.event for receipt in self.receipts if receipt.event]
