"""What must be true between commands: the ledger's figures are the auditor's, and nothing is overdue."""

from runbreaker.schemas.commands import Check
from tests.simulation.auditor.books import require
from tests.simulation.auditor.leases import LONGEST_LEASE, MOST_AGING, SHORTEST_LEASE


def judge_run(run):
    if run.tripping:
        run.state, run.tripping = "tripped", False
    require(run.state != "open" or run.certain < run.budget, "no trip at the line", run)
    if run.mode != "loose":
        allowed = run.top_budget + (run.top_hold if run.mode == "line" else 0)
        require(run.spent + run.held - run.uncovered <= allowed, "overshoot", run)


def judge_row(org, row):
    run = org.runs.get(row.id)
    require(run, "row of an unknown run", row)
    ours = run.state, run.mode, run.budget, run.spent, run.own_spent, run.expires_at, [up.id for up in run.chain[1:]]
    theirs = row.state, row.mode, row.budget, row.spent, row.own_spent, row.expires_at, row.ancestors
    require(ours == theirs, "receipts do not sum to the run", run, row)
    require(row.held == run.held, "hold left behind", run, row)


def judge_report(org, report):
    require((report.seq, report.hash) == (org.seq, org.hash), "broken chain", report)
    for row in report.runs:
        judge_row(org, row)
    for row in report.caps:
        meter = (org.keys[row.key_id] if row.key_id else org.account).meters[row.cap.window]
        require((row.spent, row.held) == (meter.spent, meter.held), "receipts do not sum to the cap", meter, row)


def judge_deadlines(org, leases, now, age):
    for call in list(org.calls.values()):
        if call.forsaken:
            if now > call.deadline:
                org.release(call)
        elif call.state == "timed":
            require(age <= call.deadline + MOST_AGING, "hold left behind", call)
        elif call.state != "booked":
            silence = age - leases[call.sender].heard_at
            require(silence <= LONGEST_LEASE, "hold left behind", call)
            require(call.state != "queued" or now <= call.deadline, "waiter starved", "its wait ran out", call)
            call.forsaken = type(call.request) is Check and silence >= SHORTEST_LEASE
