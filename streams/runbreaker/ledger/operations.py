"""What members and keys ask of single runs and calls: approve, stop, finish, correct and inspect."""

from runbreaker.ledger import caps, holds, runs, settlement
from runbreaker.ledger.names import named
from runbreaker.ledger.rows import Org
from runbreaker.ledger.state import State
from runbreaker.schemas.answers import Done, Report
from runbreaker.schemas.commands import Approve, Bill, Correct, Finish, Inspect, Stop
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.receipts import Approved


def approve(state: State, org: Org, command: Approve) -> Done:
    if not command.run_id:
        return Done(command.counter, "invalid", "An approval needs a run id.")
    name = named(command.org_id, command.run_id)
    run = state.runs.get(name)
    detail = Approved(command.budget)
    state.record(org, "approved", [run] if run else [], run_id=command.run_id, actor=command.actor, detail=detail)
    if run is None:
        state.approvals.put(name, command.budget)
    else:
        runs.approve(state, org, run, command.budget)
    return Done(command.counter)


def stop(state: State, org: Org, command: Stop) -> Done:
    """A run that is closed already stays as it is."""
    run = state.runs.get(named(command.org_id, command.run_id))
    if run is None:
        return Done(command.counter, "not_found", "No run has that id.")
    runs.expire_if_due(state, org, run)
    if run.state == "open":
        runs.close(state, org, run, "stopped", actor=command.actor)
    return Done(command.counter)


def finish(state: State, org: Org, command: Finish) -> Done | Report:
    run = state.runs.get(named(command.org_id, command.run_id))
    if run is None:
        return Done(command.counter, "not_found", "No run has that id.")
    if run.key_id != command.key_id:
        return Done(command.counter, "forbidden", "Only the key that opened a run can finish it.")
    runs.expire_if_due(state, org, run)
    if run.state == "open":
        runs.close(state, org, run, "finished")
    return Report(command.counter, org.chain.seq, org.chain.hash, [runs.row_of(run, org.chain.seq)])


def correct(state: State, org: Org, command: Correct) -> Done:
    booking = settlement.booked(state, command.org_id, command.call_id)
    if booking is None:
        return Done(command.counter, "not_found", "No call with that id was charged an estimate in the last 30 days.")
    if booking.estimated:
        holds.correct(state, booking, Bill(command.cost), command.actor)
    elif booking.cost != command.cost:
        return Done(command.counter, "conflict", f"That call's cost, ${format_usd(booking.cost)}, is not an estimate.")
    return Done(command.counter)


def inspect(state: State, org: Org, command: Inspect) -> Report:
    report = Report(command.counter, org.chain.seq, org.chain.hash, [], caps.rows_of(state, org, org))
    for run_id in command.run_ids:
        if run := state.runs.peek(named(command.org_id, run_id)):
            report.runs.append(runs.row_of(run, org.chain.seq))
    for key_id in command.key_ids:
        if key := state.keys.get(named(command.org_id, key_id)):
            report.caps += caps.rows_of(state, org, key)
    return report
