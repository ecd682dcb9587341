"""What members and keys ask of single runs and calls: approve, stop, finish, correct and inspect."""

from runbreaker.ledger import caps, endings, holds, runs
from runbreaker.ledger.book import Book
from runbreaker.ledger.rows import Org
from runbreaker.schemas.answers import Done, Report
from runbreaker.schemas.commands import Approve, Bill, Correct, Finish, Inspect, Stop
from runbreaker.schemas.money import format_usd


def approve(book: Book, org: Org, command: Approve) -> Done:
    if not command.run_id:
        return Done(command.counter, "invalid", "An approval needs a run id.")
    name = f"{command.org_id}/{command.run_id}"
    run = book.runs.get(name)
    detail = {"budget_usd": format_usd(command.budget)}
    book.record(org, "approved", [run] if run else [], run_id=command.run_id, actor=command.actor, detail=detail)
    if run is None:
        book.approvals.put(name, command.budget)
    else:
        runs.approve(book, org, run, command.budget)
    return Done(command.counter)


def stop(book: Book, org: Org, command: Stop) -> Done:
    """A run that is closed already stays as it is."""
    run = book.runs.get(f"{command.org_id}/{command.run_id}")
    if run is None:
        return Done(command.counter, "not_found", "No run has that id.")
    runs.expire_if_due(book, org, run)
    if run.state == "open":
        runs.close(book, org, run, "stopped", actor=command.actor)
    return Done(command.counter)


def finish(book: Book, org: Org, command: Finish) -> Done | Report:
    run = book.runs.get(f"{command.org_id}/{command.run_id}")
    if run is None:
        return Done(command.counter, "not_found", "No run has that id.")
    if run.key_id != command.key_id:
        return Done(command.counter, "forbidden", "Only the key that opened a run can finish it.")
    runs.expire_if_due(book, org, run)
    if run.state == "open":
        runs.close(book, org, run, "finished")
    return Report(command.counter, org.chain.seq, org.chain.hash, [runs.row_of(run, org.chain.seq)])


def correct(book: Book, org: Org, command: Correct) -> Done:
    booking = endings.booked(book, command.org_id, command.call_id)
    if booking is None:
        return Done(command.counter, "not_found", "No call with that id was charged an estimate in the last 30 days.")
    if booking.estimated:
        holds.correct(book, booking, Bill(command.cost), command.actor)
    elif booking.cost != command.cost:
        return Done(command.counter, "conflict", f"That call's cost, ${format_usd(booking.cost)}, is not an estimate.")
    return Done(command.counter)


def inspect(book: Book, org: Org, command: Inspect) -> Report:
    report = Report(command.counter, org.chain.seq, org.chain.hash, [], caps.rows_of(book, org, org))
    for run_id in command.run_ids:
        if run := book.runs.peek(f"{command.org_id}/{run_id}"):
            report.runs.append(runs.row_of(run, org.chain.seq))
    for key_id in command.key_ids:
        if key := book.keys.get(f"{command.org_id}/{key_id}"):
            report.caps += caps.rows_of(book, org, key)
    return report
