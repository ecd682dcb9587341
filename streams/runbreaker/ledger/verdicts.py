"""Tells a request's sender the ledger's decision, and receipts a refusal."""

from typing import Any, Final

from runbreaker.ledger import caps, holds, learning
from runbreaker.ledger.limits import Refuse
from runbreaker.ledger.rows import Call
from runbreaker.ledger.state import Path, State
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.receipts import Refused

# Level 1 hashed these sentences into its receipts, and its edges show them as they are.
_LEVEL_1_SENTENCES: Final = {
    ("invalid_run_parent", "parent_unknown"): "names no run of this organization",
    ("invalid_run_parent", "parent_too_deep"): "would nest runs more than 8 levels deep",
    ("budget_unverifiable", "edge_lost"): (
        "Calls lost with a failed gateway process are counted at their whole holds and leave no room. "
        "Correct their estimated charges to go on."
    ),
    ("budget_unverifiable", "ledger_full"): "The organization has reached the most that the ledger can count.",
    ("budget_unverifiable", "turn_lapsed"): "The call's turn lapsed before the gateway could take it.",
}


def answer(state: State, path: Path, call: Call, outcome: Any, **fields: Any) -> None:
    verdict = Verdict(call.counter, outcome, call.id, call.hold, call.output_limit, call.loose, **fields)
    if path.runs:
        run = path.runs[0]
        verdict.run_budget, verdict.run_spent, verdict.clamp_reason = run.budget, run.spent, call.clamp_reason
        if run.usual and outcome == "admitted":
            verdict.latest = learning.latest(path, call)
    state.answer(call.sender, verdict)


def refuse(state: State, path: Path, call: Call, refusal: Refuse, event: str = "", run_id: str = "") -> None:
    holds.release(state, path, call)
    call.hold, call.output_limit = 0, None
    run, status, reason = refusal.run, refusal.status, reason_for(state, refusal)
    facts: dict[str, Any] = {"reason": reason or None, "needed_usd": refusal.needed or None}
    if run is not None:
        own = path.runs[0]
        if refusal.code in ("budget_exceeded", "batch_too_large", "run_paused"):
            facts["scope"] = facts["window"] = "run"
        if run is not own:
            facts["ancestor"] = run.id
        if run.state != "open":
            _count_refusal(state, path, run.id)
            if not own.refused:
                own.refused, event = True, "run.refused"
    elif status is not None:
        if status.certain >= status.cap.limit:
            caps.announce_reached(state, path.org, status)
        facts |= status.figures
    detail = Refused(**facts, waited_for=call.waited_for or None)
    state.record_call(path, call, "refused", code=refusal.code, event=event, detail=detail, run_id=run_id)
    scope, window = detail.scope or "", detail.window or ""
    told = reason or detail.tag or ""
    answer(
        state, path, call, "refused", code=refusal.code, scope=scope, window=window, detail=told, needed=refusal.needed
    )


def reason_for(state: State, refusal: Refuse) -> str:
    if state.head.level == 1:
        return _LEVEL_1_SENTENCES.get((refusal.code, refusal.reason), refusal.reason)
    return refusal.reason


def _count_refusal(state: State, path: Path, closed_id: str) -> None:
    for run in path.runs if state.head.level > 1 else ():
        run.refusals += 1
        if run.id == closed_id:
            return
