"""Senders' leases: which counters are new, and whose calls lapse when a sender falls silent."""

from typing import Final

from runbreaker.ledger.calls import cuts, holds
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Lease
from runbreaker.schemas.commands import Heartbeat
from runbreaker.schemas.receipts import EdgeLost

LEASE: Final = 30_000  # milliseconds on the aged clock


def renew(state: State, reply_to: int) -> None:
    lease = state.leases.rows.get(state.sender)
    if lease is None:
        # A sender that comes back must still have its repeats ignored.
        lease = state.old_leases.get(state.sender)
        if lease is None:
            lease = Lease(0)
        else:
            state.old_leases.delete(state.sender)
    lease.reply_to, lease.renewed = reply_to, state.head.aged
    state.leases.put(state.sender, lease)


def claim(state: State, counter: int) -> bool:
    """True the first time that the record's sender uses this counter, unless a heartbeat has said that it is over."""
    lease = state.leases.rows[state.sender]
    if counter > lease.floor:
        if counter in lease.seen:
            return False
        lease.seen.add(counter)
        return True
    if counter not in lease.missing:
        return False
    lease.missing.remove(counter)
    return True


def heartbeat(state: State, command: Heartbeat) -> None:
    lease = state.leases.rows[state.sender]
    if command.beat <= lease.beat or command.issued < lease.floor:
        return
    still_open, issued = set(command.open), command.issued
    unseen = {counter for counter in still_open - lease.seen if lease.floor < counter <= issued}
    lease.missing = (lease.missing & still_open) | unseen
    lease.seen = {counter for counter in lease.seen if counter > issued}
    lease.beat, lease.floor = command.beat, issued
    calls = state.calls.leased_to(state.sender)
    for counter in sorted(calls.keys() - still_open):
        if counter <= issued:
            holds.lapse(state, calls[counter])
    for counter in sorted(counter for counter, call in calls.items() if call.cut and counter in still_open):
        cuts.tell(state, calls[counter])  # again, since answers get lost
    watched = {}
    for progress in command.progress if state.rules.calls_report_progress else ():
        if (call := calls.get(progress.counter)) and call.kind == "call" and call.phase == "admitted":
            holds.note_progress(state, call, progress)
            if call.held_as == "watched":
                watched[call.id] = call
    for stream in watched.values():
        path = state.path(stream)
        cuts.review(state, path, stream)
        if stream.cut is None:
            cuts.renew_cover(state, path, stream)


def lapse_silent(state: State) -> None:
    aged = state.head.aged
    if aged < state.leases_due:
        return
    for sender, lease in sorted(state.leases.rows.items()):
        if lease.renewed + LEASE <= aged:
            _lapse_calls(state, sender)
            state.leases.delete(sender)
            state.old_leases.put(sender, lease)
    state.leases_due = min((lease.renewed for lease in state.leases.rows.values()), default=aged) + LEASE


def _lapse_calls(state: State, sender: str) -> None:
    charged: dict[str, list[int]] = {}
    for _, call in sorted(state.calls.leased_to(sender).items()):
        if (cost := holds.lapse(state, call)) is not None:
            charged.setdefault(call.org_id, []).append(cost)
    for org_id, costs in charged.items() if state.rules.receipts_tell_more else ():
        state.record(state.orgs[org_id], "edge_lost", [], EdgeLost(len(costs), sum(costs)), event="edge.lost")
