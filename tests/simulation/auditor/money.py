"""Judges the receipts that carry money: each is owed by a command, or is the lapse of a hold whose time is up."""

from runbreaker.schemas import commands as c
from tests.simulation.auditor.books import DAY, SECOND, require
from tests.simulation.auditor.leases import SHORTEST_LEASE

CORRECTABLE = 30 * DAY


def follow(step, org, call, answer):
    """Follow a command that ends or corrects `call`, and note the bill that must now be receipted, if any."""
    bill = _owed_by(org, call, step.command, answer, step.now, step.age)
    step.owed = bill and (call, bill)


def read(step, org, leases, receipt):
    asking = step.asking
    if asking and type(asking.request) is c.Charge and asking.id == receipt.call_id:
        org.remember_key(asking, step.now)
        org.place(asking, 0, "held")
        step.owed = asking, c.Bill(asking.request.amount)
    if step.owed and step.owed[0].id == receipt.call_id:
        _record(org, *step.owed, receipt, step.now)
        step.owed = None
    else:
        call = org.calls.get(receipt.call_id)
        require(call, "charged twice, or never admitted", receipt)
        _record_lapse(org, call, leases[call.sender], receipt, step.now, step.age)


def _owed_by(org, call, command, answer, now, age):
    kind, state = type(command), call.state if call else "over"
    if kind is c.Correct:
        if state == "booked" and call.estimate:
            require(not answer.error or now >= call.charged_at + CORRECTABLE, "correction refused", call, answer)
            return None if answer.error else c.Bill(command.cost)
    elif kind in (c.Settle, c.SettleHold):
        if state == ("held" if kind is c.Settle else "timed"):
            return command.bill
        if state == "booked" and call.lapsed:
            call.lapsed = False
            return command.bill if call.estimate or not command.bill.estimated else None
    elif kind is c.Cancel and state != "over" and not call.shared:
        call.withdrawn = state != "booked" or call.lapsed
        if state != "booked":
            org.release(call)
        elif call.lapsed:
            call.lapsed = False
            return c.Bill(0)
    elif kind is c.Defer and state in ("held", "booked"):
        org.deferred[command.response_id] = call
        if state == "held":
            call.state, call.deadline = "timed", age + command.ttl * SECOND
    return None


def _record(org, call, bill, receipt, now):
    require(receipt.cost == bill.cost - call.cost, "wrong cost", call, bill, receipt)
    require(receipt.estimated == bill.estimated, "wrong mark of an estimate", call, bill, receipt)
    _book(org, call, receipt, now, doubtful=False)


def _record_lapse(org, call, lease, receipt, now, age):
    require(call.state in ("held", "timed"), "charged twice, or never admitted", call, receipt)
    due = call.deadline if call.state == "timed" else lease.renewed_at + SHORTEST_LEASE
    require(age >= due, "hold lapsed early", call, receipt)
    require(receipt.estimated and receipt.cost == call.hold, "a lapse must cost its hold", call, receipt)
    call.lapsed = True
    _book(org, call, receipt, now, doubtful=call.state == "held")


def _book(org, call, receipt, now, doubtful):
    request, correction = call.request, call.state == "booked"
    kind = "corrected" if correction else "charged" if isinstance(request, c.Spend) else "served"
    require(receipt.kind == kind, "wrong kind of receipt", call, receipt)
    run = call.chain[0] if call.chain else None
    require((receipt.run_id, receipt.key_id) == (run.id if run else "", request.key_id), "misattributed", call, receipt)
    tags = (run.tags if run else {}) | request.tags | call.key.tags
    require(receipt.tags == tags, "wrong tags", tags, receipt)
    covered = call.cost if correction else call.hold
    org.release(call)
    org.spend(call, call.cost + receipt.cost, doubtful, covered)
    call.estimate, call.charged_at = receipt.estimated, call.charged_at or now
    if call.estimate or call.lapsed:
        call.state = "booked"
        org.calls[call.id] = call
