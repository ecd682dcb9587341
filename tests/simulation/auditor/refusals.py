"""Judges refusals. Each must be true, and of several that are, a run's comes first and then the narrowest cap's."""

from runbreaker.schemas.commands import Hold
from tests.simulation.auditor import admission
from tests.simulation.auditor.state import require

_BY_STATE = {
    "tripped": ("budget_exceeded", "run", "run"),
    "expired": ("run_expired", "", ""),
    "stopped": ("run_stopped", "", ""),
    "finished": ("run_stopped", "", ""),
}
_BY_CODE = {"loop": ("loop_detected", "", ""), "max_calls": ("max_calls", "", "")}
FOR_GOOD = {*_BY_STATE.values(), *_BY_CODE.values()}


def judge(org, call, verdict, now):
    require(_is_true(org, call, verdict, now), "refused without cause", call, verdict)


def _refuses(run):
    """One that ended with its parent leaves the reason to that parent, while it knows of one."""
    return run.state != "open" and (run.code != "parent_closed" or run.shrunk)


def _is_true(org, call, verdict, now):
    code = verdict.code
    if code == "invalid_api_key":
        return not call.key.works_at(now)
    if closed := {_BY_CODE.get(run.code) or _BY_STATE[run.state] for run in call.chain if _refuses(run)}:
        return (code, verdict.scope, verdict.window) in closed
    if code == "unbounded_request":
        return admission.is_strict(call) and call.request.quote.unbounded
    if code == "budget_exceeded":
        return _is_at_a_cap(org, call, verdict)
    limits = admission.limits(org, call)
    if code == "budget_unverifiable":
        hold = admission.least_hold(call)
        return any(
            meter.doubtful and not admission.has_room(mode, meter.spent, 0, hold, limit)
            for meter, mode, limit in limits
        )
    call.hold = admission.hold_for(call)
    if code == "batch_too_large":
        return admission.is_batch(call) and any(
            meter.spent + meter.held + call.hold > most for meter, _, most in limits
        )
    never_waits = call.state == "new" and (not org.policy.max_wait_seconds or admission.is_batch(call))
    waited = call.state != "new" and now >= call.deadline
    if admission.is_paused(call):
        return code == "run_paused" and (waited or never_waits)
    return code == "budget_busy" and (waited or (never_waits and admission.kept_out_by_holds(org, call)))


def _is_at_a_cap(org, call, verdict):
    tool = call.request.amount if type(call.request) is Hold and org.level > 1 else 0
    reached = [
        (account, cap.window)
        for account, cap, meter in org.caps_over(call)
        if cap.armed and (meter.certain >= cap.limit or tool > cap.limit)
    ]
    narrowest = {(account.scope, window) for account, window in reached if account is reached[0][0]}
    return (verdict.scope, verdict.window) in narrowest and not admission.is_free(call)
