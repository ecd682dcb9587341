"""What `exec` tells of its run when the command has ended."""

from decimal import Decimal
from typing import Final

from runbreaker.client import RunStatus
from runbreaker.exec import say

_TRIPS: Final = {
    "loop": "tripped, because its steps were repeating",
    "max_calls": "tripped at its limit of calls",
    "no_room": "tripped, because its next call could have passed the budget",
}


def dollars(amount: Decimal) -> str:
    """Exact, and with no more zeros than cents need."""
    whole, _, fraction = f"{amount:f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def _outcome(run: RunStatus) -> str:
    if run.state == "tripped":
        return _TRIPS.get(run.code, "tripped at its budget")
    if run.state == "finished" and run.refusals and run.parent_id:
        return "was cut off with a run above it"
    if run.state == "finished" and run.spent and not run.remaining:
        return "finished while paused at its budget"
    return "was stopped by a member" if run.state == "stopped" else run.state


def report(run: RunStatus, program: str) -> None:
    calls = f"{run.calls:,} call{'s' * (run.calls != 1)}" + (f", {run.refusals:,} refused" if run.refusals else "")
    held = f" (and {dollars(run.held)} is still held)" if run.held else ""
    outcome = _outcome(run)
    spent = f"{dollars(run.spent)} spent of {dollars(run.budget)}{held}"
    say(f"{calls}, {spent}. Run {run.id} {outcome}.", loud=outcome != "finished")
    if not (run.calls or run.refusals or run.spent or run.held):
        say(f"WARNING: {program} made no call through the edge, or none that was admitted.", loud=True)
        say(
            "If it did reach a model, it went round the budget: look for an address or a sign-in in its own settings.",
            loud=True,
        )
