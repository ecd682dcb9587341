"""One partition's state, and what the record being applied has produced so far. The rules are in the other modules."""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from runbreaker.ledger.due_queue import DueQueue
from runbreaker.ledger.expiring import DAY, ExpiringTable
from runbreaker.ledger.rows import FORMAT, RULES, Booking, Call, Head, Key, Lease, Org, Reference, Run
from runbreaker.ledger.store import LiveTable, Store, Table
from runbreaker.ledger.waiting import Waiting
from runbreaker.schemas.answers import Answer
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.directory import Entry, MemberEntry, PriceEntry, WebhookEntry
from runbreaker.schemas.events import Receipt, RunRow, chain_hash

DirectoryChange = tuple[str, Entry | None]

# No organization's spend and holds pass this, so that every sum fits the 64 bits of Avro and ClickHouse.
CEILING: Final = 4 * 10**18


@dataclass(slots=True)
class Output:
    """What one record decided. `answers` are for its sender, and `others` for those whose waiting calls it moved."""

    answers: list[Answer] = field(default_factory=list)
    others: dict[tuple[str, int], list[Answer]] = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    runs: list[RunRow] = field(default_factory=list)
    directory: list[DirectoryChange] = field(default_factory=list)


class Path(NamedTuple):
    """All that a call counts against. `runs` is its run and then that run's ancestors, or empty."""

    org: Org
    key: Key
    runs: list[Run]


class State:
    """Tables are keyed by organization first: ORG, ORG/KEY, ORG/RUN and so on. Calls and leases are keyed by id."""

    def __init__(self, store: Store) -> None:
        self._heads = LiveTable("h", Head)
        self.calls = LiveTable("c", Call)
        self.leases = LiveTable("l", Lease)
        self.expiries = LiveTable("e", int)
        self.live: tuple[LiveTable[Any], ...] = (self._heads, self.calls, self.leases, self.expiries)
        self.head = head = self._load(store)

        self.runs = Table(store, "runs", "", Run)
        self.orgs = Table(store, "accounts", "org/", Org)
        self.keys = Table(store, "accounts", "key/", Key)
        self.members = Table(store, "accounts", "member/", MemberEntry)
        self.prices = Table(store, "accounts", "price/", PriceEntry)
        self.webhooks = Table(store, "accounts", "webhook/", WebhookEntry)
        self.approvals = Table(store, "accounts", "approval/", int)
        self.bookings = ExpiringTable(store, head, "booking", Booking, 30 * DAY)
        self.responses = ExpiringTable(store, head, "response", Reference, 31 * DAY)
        self.idempotency = ExpiringTable(store, head, "idempotency", Reference, DAY)
        self.old_leases = ExpiringTable(store, head, "lease", Lease, 30 * DAY)
        self.expiring_tables: tuple[ExpiringTable[Any], ...] = (
            self.bookings,
            self.responses,
            self.idempotency,
            self.old_leases,
        )
        self.tables: tuple[Table[Any], ...] = (
            *(self.runs, self.orgs, self.keys, self.members, self.prices, self.webhooks, self.approvals),
            *(table for expiring in self.expiring_tables for table in expiring.tables),
        )

        # Indexes over the live rows.
        self.expiring = DueQueue(dict(self.expiries.rows))
        self.waits_ending = DueQueue()
        self.holds_ending = DueQueue()
        self.waiting = Waiting()
        self.leased: dict[str, dict[int, Call]] = {sender: {} for sender in self.leases.rows}
        self.leases_due = 0
        for call in sorted(self.calls.rows.values(), key=lambda call: call.ticket):
            self._index(call)

        self.sender = ""
        self.output = Output()
        self.changed_runs: dict[tuple[str, str], Run] = {}

    def path(self, org_id: str, key_id: str, run_id: str) -> Path:
        runs = self.lineage(self.runs[f"{org_id}/{run_id}"]) if run_id else []
        return Path(self.orgs[org_id], self.keys[f"{org_id}/{key_id}"], runs)

    def lineage(self, run: Run) -> list[Run]:
        if not run.ancestors:
            return [run]
        return [run, *(self.runs[f"{run.org_id}/{ancestor}"] for ancestor in run.ancestors)]

    def answer(self, sender: str, answer: Answer) -> None:
        if sender == self.sender:
            self.output.answers.append(answer)
        else:
            self.output.others.setdefault((sender, self.leases.rows[sender].reply_to), []).append(answer)

    def record(self, org: Org, kind: str, runs: list[Run], **fields: Any) -> None:
        """Add a receipt to the organization's chain, with the figures of `runs[0]`. All of `runs` go to history."""
        chain = org.chain
        chain.seq += 1
        receipt = Receipt(org.entry.org_id, chain.seq, kind, self.head.now, **fields)
        if runs:
            run = runs[0]
            receipt.run_id = run.id
            receipt.run_spent, receipt.run_held, receipt.run_budget = run.spent, run.held, run.budget
            for each in runs:
                self.changed_runs[each.org_id, each.id] = each
        chain.hash = receipt.hash = chain_hash(chain.hash, receipt)
        self.output.receipts.append(receipt)

    def record_call(self, path: Path, call: Call, kind: str, **fields: Any) -> None:
        fields.setdefault("model", call.model)
        self.record(
            path.org, kind, path.runs, key_id=call.key_id, call_id=call.id, tags=call.tags, label=call.label, **fields
        )

    def touch_head(self) -> None:
        self._heads.put("", self.head)

    def _load(self, store: Store) -> Head:
        tables = {table.prefix: table for table in self.live}
        stored = store.get("live", self._heads.prefix)
        if stored is None:
            return Head()
        self._heads.load(self._heads.prefix, stored)
        head = self._heads.rows[""]
        if head.format > FORMAT or head.rules > RULES:
            raise NewerSchemaError("a later release of runbreaker wrote this ledger's state. Upgrade this process.")
        for key, value in store.scan("live"):
            tables[key[:1]].load(key, value)
        return self._heads.rows[""]

    def _index(self, call: Call) -> None:
        if call.phase == "detached":
            self.holds_ending.set(call.id, call.due)
            return
        self.leased[call.sender][call.counter] = call
        if call.phase == "waiting":
            run = self.runs.peek(f"{call.org_id}/{call.run_id}")
            self.waiting.join(call, run.ancestors if run else ())
            self.waiting.park(call, call.blocked_by)
            self.waits_ending.set(call.id, call.due)
