"""Judges what subscribers are told: every closing and every first refusal, and no warning without cause."""

from runbreaker.schemas.fields import WHOLE
from tests.simulation.auditor.admission import CLOSED, is_free
from tests.simulation.auditor.books import require

EVENTS = {
    "tripped": "run.tripped",
    "expired": "run.expired",
    "stopped": "run.stopped",
    "warned": "run.warned",
    "cap_reached": "cap.reached",
    "cap_warned": "cap.warned",
}


def judge_receipt(org, run, receipt):
    kind, event = receipt.kind, receipt.event
    require(event == EVENTS.get(kind, "") or (kind, event) == ("refused", "run.refused"), "wrong event", receipt)
    if kind == "warned":
        require(_nears(org, run, run.budget), "warned without cause", run, receipt)
    elif kind in ("cap_reached", "cap_warned"):
        account, window = org.keys[receipt.key_id] if receipt.key_id else org.account, receipt.detail["window"]
        meter, limit = account.meters[window], account.caps[window].limit
        true = meter.certain >= limit if kind == "cap_reached" else _nears(org, meter, limit)
        require(true, "warned without cause", meter, receipt)
    elif event:
        require(event not in run.announced, "announced twice", receipt)
    if run and event:
        run.announced.add(event)


def judge_refusal(step, call, verdict):
    require(step.noted.get(call.id) == ("refused", verdict.code), "refusal without a receipt", call, verdict)
    if (verdict.code, verdict.scope, verdict.window) in CLOSED.values():
        require("run.refused" in call.chain[0].announced, "first refusal not announced", call)


def judge_shadows(step, org, call):
    would = any(not cap.armed and meter.certain >= cap.limit for _, cap, meter in org.caps_over(call))
    require((call.id in step.noted) == (would and not is_free(call)), "wrong shadow", call)


def _nears(org, meter, limit):
    return any(meter.certain * WHOLE >= limit * fraction for fraction in org.policy.warn_at)
