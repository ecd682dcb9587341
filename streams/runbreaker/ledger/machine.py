"""The ledger of one partition. The same records at the same times give the same output, byte for byte."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from runbreaker.ledger import admission, changes, endings, holds, leases, orders, runs
from runbreaker.ledger.book import Book, DirectoryChange, Output
from runbreaker.ledger.rows import RULES, Org
from runbreaker.ledger.store import Store, StoredRow
from runbreaker.schemas import commands
from runbreaker.schemas.answers import Answer, Done, Verdict
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.commands import Command, Commands
from runbreaker.schemas.directory import Entry
from runbreaker.schemas.events import Receipt, chain_hash
from runbreaker.schemas.fields import partition_of

__all__ = ["Checkpoint", "Ledger", "Output"]

MAX_AGEING: Final = 2000  # for one record, so that an outage of the log lapses no lease and no hold
MAX_TIMERS: Final = 1000  # for one record, so that a mass expiry delays no call for long
TICK: Final = 1000

_ANSWERED: Final[dict[type, Callable[[Book, Org, Any], Answer]]] = {
    commands.SettleHold: lambda book, _, command: endings.settle_hold(book, command),
    commands.Finish: orders.finish,
    commands.Inspect: orders.inspect,
    commands.Approve: orders.approve,
    commands.Stop: orders.stop,
    commands.Correct: orders.correct,
    commands.CreateKey: changes.create_key,
    commands.RevokeKey: changes.revoke_key,
    commands.SetCap: changes.set_cap,
    commands.SetPolicy: changes.set_policy,
    commands.SetPrice: changes.set_price,
    commands.AddMember: changes.add_member,
    commands.RemoveMember: changes.remove_member,
    commands.AddWebhook: changes.add_webhook,
    commands.RemoveWebhook: changes.remove_webhook,
}


class Checkpoint(NamedTuple):
    """The changes since the last checkpoint, up to the record before `next`. Store all of it or none."""

    next: int
    rows: list[StoredRow]
    directory: list[DirectoryChange]


class Ledger:
    """If any method raises, this object is spoiled: stop, and load another from the store."""

    def __init__(self, store: Store, partition: int = 0, partitions: int = 1) -> None:
        self._book = Book(store)
        self._partition = partition
        self._partitions = partitions
        self._directory: dict[str, Entry | None] = {}

    @property
    def next(self) -> int:
        """The offset of the next record."""
        return self._book.head.next

    @property
    def open_runs(self) -> int:
        """Runs that have yet to close or reach their TTL."""
        return len(self._book.expiries.rows)

    @property
    def open_calls(self) -> int:
        """Calls that wait or hold money."""
        return len(self._book.calls.rows)

    @property
    def waiting_calls(self) -> int:
        return len(self._book.waits_ending)

    def apply(self, record: Commands, time: int) -> Output:
        book = self._book
        book.sender, book.output = record.sender, Output()
        head = book.head
        if time > head.now:
            head.aged += min(time - head.now, MAX_AGEING)
            head.now = time
        if any(not isinstance(command, commands.Tick | commands.AdoptRules) for command in record.commands):
            leases.renew(book, record.reply_to)
        self._pass_time()
        for command in record.commands:
            self._execute(command)
            admission.serve_waiting(book)
        return self._end_record()

    def reject(self, reason: str, time: int) -> Output:
        """Step over bytes that are no command. Only the receipt that names their offset shows for it."""
        self._book.output = Output()
        self._reject(reason, max(time, self._book.head.now))
        return self._end_record()

    def next_due(self) -> int | None:
        """The time at which the partition's owner should append a Tick, unless another record has come by then."""
        book = self._book
        times = [first[0] for agenda in (book.expiring, book.waits_ending) if (first := agenda.first())]
        if book.calls.rows:
            times.append(book.head.now + TICK)
        return min(times, default=None)

    def checkpoint(self) -> Checkpoint:
        """Records may be applied while it is being stored. Call `checkpointed` before cutting the next."""
        book = self._book
        book.touch_head()
        rows = [row for table in book.tables for row in table.cut()]
        rows += [row for live in book.live for row in live.cut()]
        directory, self._directory = self._directory, {}
        return Checkpoint(self.next, rows, list(directory.items()))

    def checkpointed(self) -> None:
        """The store now holds the last checkpoint's rows, so they need not stay in memory."""
        for table in self._book.tables:
            table.stored()

    def directory(self) -> list[DirectoryChange]:
        """Every row of the directory as it stands. Scans the store's `accounts` table."""
        return list(changes.directory(self._book))

    def _pass_time(self) -> None:
        book, head = self._book, self._book.head
        leases.lapse_silent(book)
        for _ in range(MAX_TIMERS):
            if (name := book.expiring.pop(head.now)) is not None:
                run = book.runs[name]
                runs.expire_if_due(book, book.orgs[run.org_id], run)
            elif (name := book.holds_ending.pop(head.aged)) is not None:
                holds.lapse(book, book.calls.rows[name])
            elif (name := book.waits_ending.pop(head.now)) is not None:
                admission.wait_ended(book, book.calls.rows[name])
            else:
                break
        admission.serve_waiting(book)
        for memos in book.memos:
            memos.sweep()

    def _execute(self, command: Command) -> None:
        book = self._book
        match command:
            case commands.Admit() | commands.Check() | commands.Hold() | commands.Charge():
                if leases.claim(book, command.counter):
                    self._request(command)
            case commands.Settle():
                endings.settle(book, command)
            case commands.Heartbeat():
                leases.heartbeat(book, command)
                book.answer(book.sender, Done(0))
            case commands.Confirm():
                admission.confirm(book, command.org_id, command.counter)
            case commands.Cancel():
                endings.cancel(book, command)
            case commands.Defer():
                if book.orgs.peek(command.org_id):
                    endings.defer(book, command)
            case commands.Tick():
                pass
            case commands.AdoptRules():
                if command.version > RULES:
                    raise NewerSchemaError(
                        f"the log adopts version {command.version} of the ledger's rules at offset {self.next}, "
                        f"and this release knows version {RULES}. Upgrade this process."
                    )
                book.head.rules = max(book.head.rules, command.version)
            case _:
                if leases.claim(book, command.counter):
                    book.answer(book.sender, self._answer(command))

    def _request(self, command: commands.Admit | commands.Check | commands.Hold | commands.Charge) -> None:
        book = self._book
        if key := book.keys.get(f"{command.org_id}/{command.key_id}"):
            admission.request(book, book.orgs[command.org_id], key, command)
            return
        self._reject(f"{type(command).__name__} for a key that this partition does not have", book.head.now)
        book.answer(book.sender, Verdict(command.counter, "refused", code="invalid_api_key"))

    def _answer(self, command: commands.Addressed) -> Answer:
        book = self._book
        if partition_of(command.org_id, self._partitions) != self._partition:
            self._reject(f"{type(command).__name__} for an organization of another partition", book.head.now)
            return Done(command.counter, "invalid", "The command reached another organization's partition.")
        if isinstance(command, commands.CreateOrg):
            return changes.create_org(book, command)
        if org := book.orgs.get(command.org_id):
            return _ANSWERED[type(command)](book, org, command)
        return Done(command.counter, "not_found", "No organization has that id.")

    def _reject(self, reason: str, time: int) -> None:
        """These receipts belong to no organization, so each partition chains its own."""
        chain = self._book.head.rejections
        chain.seq += 1
        detail = {"offset": str(self.next), "reason": reason[:512]}
        receipt = Receipt(f"partition:{self._partition}", chain.seq, "rejected", time, detail=detail)
        chain.hash = receipt.hash = chain_hash(chain.hash, receipt)
        self._book.output.receipts.append(receipt)

    def _end_record(self) -> Output:
        book, output = self._book, self._book.output
        book.head.next += 1
        if book.changed_runs:
            output.runs = [runs.row_of(run, book.orgs[run.org_id].chain.seq) for run in book.changed_runs.values()]
            book.changed_runs = {}
        for name, entry in output.directory:
            self._directory.pop(name, None)  # an organization's own row must stay behind its others
            self._directory[name] = entry
        return output
