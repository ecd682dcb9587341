"""A call's life, and the indexes that follow it. Nothing else sets a call's phase.

    new --> admitted                           it fits at once
        --> waiting --> offered --> admitted   its edge may have died meanwhile, so it must confirm its turn
                                --> detached   a tool's hold, at once or after a wait
    admitted --> detached                      a call that goes on at the provider

A call ends from any phase. Until it is detached it is on its sender's lease, and lapses with that. A detached one
lapses at `due`, on the aged clock. While a call waits, `due` is when to look at it again.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from runbreaker.ledger.state.due_queue import DueQueue
from runbreaker.ledger.state.pools import Pools
from runbreaker.ledger.state.rows import Call
from runbreaker.ledger.state.store import LiveTable
from runbreaker.ledger.state.waiting import Waiting


class Calls:
    """The calls that wait or hold money."""

    def __init__(self) -> None:
        self.table = LiveTable("c", Call)
        self.rows = self.table.rows
        self.waiting = Waiting()
        self.pools = Pools()
        self.waits_ending = DueQueue()
        self.holds_ending = DueQueue()
        self._leased: dict[str, dict[int, Call]] = {}

    def index_loaded(self, ancestors_of: Callable[[Call], Iterable[str]]) -> None:
        for call in sorted(self.rows.values(), key=lambda call: call.ticket):
            self.pools.join(call)
            if call.phase == "detached":
                self.holds_ending.set(call.id, call.due)
                continue
            self._leased.setdefault(call.sender, {})[call.counter] = call
            if call.phase == "waiting":
                self.waiting.join(call, ancestors_of(call))
                self.waiting.park(call, call.blocked_by)
                self.waits_ending.set(call.id, call.due)

    def find(self, org_id: str, call_id: str) -> Call | None:
        call = self.rows.get(call_id)
        return call if call and call.org_id == org_id else None

    def leased_to(self, sender: str) -> dict[int, Call]:
        """By counter."""
        return self._leased.get(sender, {})

    def changed(self, call: Call) -> None:
        """A stored call was changed in place."""
        self.table.put(call.id, call)

    @contextmanager
    def changing(self, call: Call) -> Iterator[None]:
        """For a change to a stored call's figures, which its pools must follow."""
        self.pools.leave(call)
        yield
        self.pools.join(call)
        self.changed(call)

    def queue(self, call: Call, ancestors: Iterable[str], deadline: int) -> None:
        call.phase, call.deadline = "waiting", deadline
        self.waiting.join(call, ancestors)
        self._lease(call)

    def wait(self, call: Call, scope: str, reopens_at: int | None) -> None:
        """Keep a queued call waiting at the scope that keeps it out, whose window may roll over before its deadline."""
        call.due = call.deadline
        if self.waiting.is_head(call):
            self.waiting.park(call, scope)
            call.due = min(call.due, call.due if reopens_at is None else reopens_at)
        self.waits_ending.set(call.id, call.due)
        self.changed(call)

    def offer(self, call: Call) -> None:
        self._stop_waiting(call)
        call.phase = "offered"
        self.changed(call)

    def admit(self, call: Call) -> None:
        call.phase = "admitted"
        self._lease(call)

    def detach(self, call: Call, due: int) -> None:
        if call.phase != "new":
            self._end_lease(call)
        if call.held_as == "watched":  # no edge can cut it any longer
            with self.changing(call):
                call.held_as, call.spared_at = "", []
        call.phase, call.due = "detached", due
        self.holds_ending.set(call.id, due)
        self.changed(call)

    def end(self, call: Call) -> None:
        """The call keeps its last phase, which a later correction or repeat goes by."""
        if call.phase == "new":
            return
        self.table.delete(call.id)
        self.pools.leave(call)
        if call.phase == "detached":
            self.holds_ending.discard(call.id)
            return
        self._end_lease(call)
        if call.phase == "waiting":
            self._stop_waiting(call)

    def _lease(self, call: Call) -> None:
        self.table.put(call.id, call)
        self._leased.setdefault(call.sender, {})[call.counter] = call

    def _end_lease(self, call: Call) -> None:
        leased = self._leased[call.sender]
        del leased[call.counter]
        if not leased:
            del self._leased[call.sender]

    def _stop_waiting(self, call: Call) -> None:
        self.waiting.leave(call)
        self.waits_ending.discard(call.id)
