"""What must be true between commands: no run is past its bound, and nothing is overdue."""

from runbreaker.schemas.commands import Check
from tests.simulation.auditor.clock import MOST_AGING
from tests.simulation.auditor.leases import LONGEST_LEASE, SHORTEST_LEASE
from tests.simulation.auditor.state import require


def judge_run(run):
    if run.paused:
        # A tool's hold may be too large only for a run above, so a run that paused for one can have room of its own.
        require(run.needed or run.certain >= run.budget, "paused with room", run)
    else:
        require(run.state != "open" or run.certain < run.budget, "no trip at the line", run)
    if run.mode != "loose" and not run.blurred:
        allowed = run.top_budget + (run.top_hold if run.mode == "line" else 0)
        require(run.spent + run.held - run.uncovered <= allowed, "overshoot", run)


def judge_deadlines(org, leases, now, age):
    for call in list(org.calls.values()):
        if call.forsaken:
            if now > call.deadline:
                org.release(call)
        elif call.state == "timed":
            require(age <= call.deadline + MOST_AGING, "hold left behind", call)
        else:
            silence = age - leases[call.sender].heard_at
            require(silence <= LONGEST_LEASE, "hold left behind", call)
            require(call.state != "queued" or now <= call.deadline, "waiter starved", "its wait ran out", call)
            call.forsaken = type(call.request) is Check and silence >= SHORTEST_LEASE
