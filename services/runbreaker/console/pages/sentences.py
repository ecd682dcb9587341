"""Receipts and runs in plain words."""

import json
from typing import Final

from runbreaker.console.pages.display import duration, exact, usd
from runbreaker.console.pages.visit import Visit
from runbreaker.schemas.events import Receipt, RunRow
from runbreaker.schemas.money import parse_usd

CLAMPS: Final = {
    "policy_max": "the self-declare threshold",
    "key_cap": "its key's total cap",
    "org_cap": "the organization's total cap",
    "parent_run": "its parent's budget",
}
_REFUSALS: Final = {
    "budget_exceeded": "{run} had reached its budget",
    "run_expired": "{run} had expired",
    "run_stopped": "{run} had been stopped or had finished",
    "budget_busy": "it waited too long behind the holds of other calls",
    "budget_unverifiable": "spend could not be verified",
    "unbounded_request": "its cost has no ceiling, which strict mode needs",
    "invalid_api_key": "its key was revoked",
    "idempotency_conflict": "its idempotency key was used for another request",
}
_ENDINGS: Final = {
    "edge_lost": "The edge was lost before it settled",
    "hold_expired": "The hold was never settled",
}


def verdict(run: RunRow, *, stopped_by: str, closed_ancestor: RunRow | None, last_refusal: str) -> str:
    """Why the run stopped, or that it has not."""
    figures = _run_figures(run.spent, run.budget)
    took = duration(run.closed_at - run.opened_at)
    match run.state:
        case "tripped" if run.budget == 0:
            return "This run tripped because its budget is $0.00."
        case "tripped" if run.spent >= run.budget:
            return f"This run tripped because it spent {figures}."
        case "tripped" if run.mode == "strict":
            return f"This run tripped because it spent {figures}, and in strict mode its next call did not fit."
        case "tripped":
            return (
                f"This run tripped when it reached its {exact(run.budget)} budget; corrections leave {usd(run.spent)}."
            )
        case "expired":
            ttl = duration(run.expires_at - run.opened_at)
            return f"This run expired because its {ttl} time limit ran out, at {figures}."
        case "stopped":
            return f"{stopped_by or 'A member'} stopped this run after {took}, at {figures}."
        case "finished":
            return f"This run finished after {took}, at {figures}."
    if closed_ancestor:
        how = "was stopped" if closed_ancestor.state == "stopped" else closed_ancestor.state
        return f"This run's calls are refused because {closed_ancestor.id}, the run above it, {how}."
    if last_refusal:
        return f"This run is open, but its last request was refused because {last_refusal}."
    return f"This run is open, and has spent {figures}."


def refusal(receipt: Receipt) -> str:
    """Completes "It was refused because"."""
    detail = receipt.detail
    if detail.get("scope") in ("key", "org"):
        owner = "its key's" if detail["scope"] == "key" else "the organization's"
        return f"{owner} {detail['window']} cap was reached, at {_cap_figures(receipt)}"
    run = f"the run above it, {detail['ancestor']}," if "ancestor" in detail else "the run"
    reason = f" ({detail['reason'].rstrip('.')})" if "reason" in detail else ""
    return _REFUSALS.get(receipt.code, "of {code}").format(run=run, code=receipt.code) + reason


def note(visit: Visit, receipt: Receipt) -> str:
    """What a row of a run's receipts says beyond its kind and its figures."""
    detail, lowered = receipt.detail, CLAMPS.get(receipt.code)
    match receipt.kind:
        case "refused" | "would_refuse":
            text = refusal(receipt)
            return text[:1].upper() + text[1:]
        case "opened" if lowered:
            return f"It declared {_dollars(detail['declared_usd'])}, lowered to {lowered}"
        case "budget_changed":
            return f"From {_dollars(detail['from_usd'])}" + (f", limited by {lowered}" if lowered else "")
        case "tripped" if receipt.code == "no_room":
            return "No room for another call in strict mode"
        case "tripped":
            return "Spend reached the budget"
        case "warned":
            return f"Spend passed {float(detail['warn_at']) * 100:g}% of the budget"
        case "expired":
            return "Observed only: the run goes on" if detail.get("armed") == "false" else "Its time ran out"
        case "held":
            return f"{exact(receipt.hold)} held"
        case "approved":
            return f"Up to {_dollars(detail['budget_usd'])}, by {visit.actor_name(receipt.actor)}"
    if receipt.actor:
        return f"By {visit.actor_name(receipt.actor)}"
    if receipt.code.startswith("provider_"):
        return f"The provider answered {receipt.code.removeprefix('provider_')}"
    if receipt.estimated and (unpriced := json.loads(receipt.pricing or "{}").get("no_rate")):
        return f"No rate is known for {', '.join(unpriced)}"
    return _ENDINGS.get(receipt.code, receipt.code.replace("_", " ").capitalize())


def alarm(visit: Visit, receipt: Receipt) -> str:
    """Follows the name of the run or key that a public event is about."""
    figures = _run_figures(receipt.run_spent, receipt.run_budget)
    match receipt.kind:
        case "cap_reached":
            cap = "shadow cap" if receipt.detail["armed"] == "false" else "cap"
            return f"reached its {receipt.detail['window']} {cap}, at {_cap_figures(receipt)}"
        case "stopped":
            return f"was stopped by {visit.actor_name(receipt.actor)}, at {figures}"
        case "refused":
            return f"was refused because {refusal(receipt)}"
    return f"spent {figures}" + (", leaving no room for another call" if receipt.code == "no_room" else "")


def _run_figures(spent: int, budget: int) -> str:
    return f"{usd(spent, against=budget)} of its {exact(budget)} budget"


def _cap_figures(receipt: Receipt) -> str:
    spent, limit = nanos(receipt.detail["spent_usd"]), nanos(receipt.detail["limit_usd"])
    return f"{usd(spent, against=limit)} of {exact(limit)}"


def _dollars(text: str) -> str:
    return exact(nanos(text))


def nanos(text: str) -> int:
    return parse_usd(text, decimals=9, most=2**63)
