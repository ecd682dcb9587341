"""One partition's state, and what the record being applied has produced so far. The rules are in the other modules."""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from runbreaker.ledger.calls import Calls
from runbreaker.ledger.due_queue import DueQueue
from runbreaker.ledger.expiring import DAY, ExpiringTable
from runbreaker.ledger.names import named
from runbreaker.ledger.rows import FORMAT, RULES, Booking, Call, Head, Holder, Key, Lease, Org, Reference, Run
from runbreaker.ledger.store import LiveTable, Store, Table
from runbreaker.schemas.answers import Answer
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.directory import Entry, MemberEntry, PriceEntry, WebhookEntry
from runbreaker.schemas.events import Receipt, RunRow, chain_hash
from runbreaker.schemas.receipts import CallKind, Detail, Kind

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
    """All that a call counts against.

    `runs` is its run and then that run's ancestors, or empty. `accounts` are what may be capped, the narrowest first.
    """

    org: Org
    key: Key
    runs: list[Run]
    accounts: tuple[Holder, ...]


class State:
    """Tables are keyed by organization first: ORG, ORG/KEY, ORG/RUN and so on. Calls and leases are keyed by id."""

    def __init__(self, store: Store) -> None:
        self._heads = LiveTable("h", Head)
        self.calls = Calls()
        self.leases = LiveTable("l", Lease)
        self.expiries = LiveTable("e", int)
        self.live: tuple[LiveTable[Any], ...] = (self._heads, self.calls.table, self.leases, self.expiries)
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
        self.waiting = self.calls.waiting
        self.leases_due = 0
        self.calls.index_loaded(self._ancestors_of)

        self.sender = ""
        self.output = Output()
        self.changed_runs: dict[tuple[str, str], Run] = {}

    def path(self, call: Call) -> Path:
        org, key = self.orgs[call.org_id], self.keys[named(call.org_id, call.key_id)]
        runs = self.lineage(self.runs[named(call.org_id, call.run_id)]) if call.run_id else []
        return Path(org, key, runs, (key, org))

    def lineage(self, run: Run) -> list[Run]:
        if not run.ancestors:
            return [run]
        return [run, *(self.runs[named(run.org_id, ancestor)] for ancestor in run.ancestors)]

    def answer(self, sender: str, answer: Answer) -> None:
        if sender == self.sender:
            self.output.answers.append(answer)
        else:
            self.output.others.setdefault((sender, self.leases.rows[sender].reply_to), []).append(answer)

    def record(
        self, org: Org, kind: Kind, runs: list[Run], detail: Detail | dict[str, str] | None = None, **fields: Any
    ) -> None:
        """Add a receipt to the organization's chain, with the figures of `runs[0]`. All of `runs` go to history."""
        chain = org.chain
        chain.seq += 1
        receipt = Receipt(org.entry.org_id, chain.seq, kind, self.head.now, **fields)
        if detail is not None:
            receipt.detail = detail if isinstance(detail, dict) else detail.stored()
        if runs:
            run = runs[0]
            receipt.run_id = run.id
            receipt.run_spent, receipt.run_held, receipt.run_budget = run.spent, run.held, run.budget
            for each in runs:
                self.changed_runs[each.org_id, each.id] = each
        chain.hash = receipt.hash = chain_hash(chain.hash, receipt)
        self.output.receipts.append(receipt)

    def record_call(self, path: Path, call: Call, kind: CallKind, **fields: Any) -> None:
        fields.setdefault("model", call.model)
        self.record(
            path.org, kind, path.runs, key_id=call.key_id, call_id=call.id, tags=call.tags, label=call.label, **fields
        )

    def touch_head(self) -> None:
        self._heads.put("", self.head)

    def _ancestors_of(self, call: Call) -> list[str]:
        run = self.runs.peek(named(call.org_id, call.run_id))
        return run.ancestors if run else []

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
