"""Judges verdicts: who may go ahead, who must wait, who is refused and why."""

from runbreaker.schemas.commands import Admit, Check
from tests.simulation.auditor.books import SECOND, require

LEAST_OUTPUT = 256
CLOSED = {
    "tripped": ("budget_exceeded", "run", "run"),
    "expired": ("run_expired", "", ""),
    "stopped": ("run_stopped", "", ""),
    "finished": ("run_stopped", "", ""),
}


def is_strict(call):
    return any(run.mode == "strict" for run in call.chain)


def is_free(call):
    return type(call.request) is Admit and call.request.quote.free


def hold_for(call, tokens=None):
    """What the call holds; under strict, with an output limit of `tokens`, or else its own."""
    request = call.request
    if type(request) is not Admit:
        return 0 if type(request) is Check else request.amount
    quote = request.quote
    if not is_strict(call):
        return quote.estimate
    return quote.ceiling - (-(quote.output_limit if tokens is None else tokens) * quote.output_rate // 10**6)


def least_hold(call):
    quote = getattr(call.request, "quote", None)
    return hold_for(call, quote and min(max(quote.least_output, LEAST_OUTPUT), quote.output_limit))


def has_room(mode, spent, held, hold, limit):
    if mode == "strict":
        return spent + held + hold <= limit and spent < limit
    return spent + (held if mode == "line" else 0) < limit


def limits(org, call):
    """Each armed limit over the call, as its meter, mode and amount."""
    check = type(call.request) is Check  # it has no hold of its own, so it asks whether anything is left
    found = [(run, "line" if check and run.mode == "strict" else run.mode, run.budget) for run in call.chain]
    if not is_free(call):
        found += [(meter, cap.mode, cap.limit) for _, cap, meter in org.caps_over(call) if cap.armed]
    return found


def judge_right(call, verdict, now):
    for run in call.chain:
        require(run.state == "open", "call on a closed run", call, verdict)
        require(now < run.expires_at or "run.expired" in run.announced, "run did not expire", call, verdict)
    require(call.key and not call.key.revoked, "call with a revoked key", call, verdict)


def judge_admission(org, call, verdict, now):
    judge_right(call, verdict, now)
    require(verdict.hold == hold_for(call, verdict.output_limit), "wrong hold", call, verdict)
    over = limits(org, call)
    for meter, mode, limit in over:
        require(has_room(mode, meter.spent, meter.held, verdict.hold, limit), "admitted without room", call, meter)
    if type(call.request) is Admit:
        _judge_output_limit(call, verdict)
        if any(mode == "loose" for _, mode, _ in over):
            require(verdict.loose, "a loose limit was not announced", call, verdict)
    if call.chain:
        run = call.chain[0]
        require((verdict.run_budget, verdict.run_spent) == (run.budget, run.spent), "wrong figures", verdict, run)
        if call.state == "new":
            clamped = (call.request.run.budget or 0) > run.budget
            require(bool(verdict.clamp_reason) == clamped, "wrong clamp reason", call, verdict)
    if type(call.request) is not Check and not is_free(call):
        for earlier in org.waiters.values():
            if earlier is call:
                break
            same_limits = earlier.chain == call.chain and earlier.key is call.key
            require(earlier.forsaken or not same_limits, "waiter overtaken", earlier, call)


def _judge_output_limit(call, verdict):
    quote, tokens = call.request.quote, verdict.output_limit
    if not is_strict(call):
        require(tokens is None, "output limited outside strict", call, verdict)
        return
    require(not quote.unbounded, "unbounded call under strict", call, verdict)
    if tokens is not None and tokens != quote.output_limit:
        least = max(quote.least_output, LEAST_OUTPUT)
        require(least <= tokens < quote.output_limit, "output limit out of range", call, verdict)
        one_more = hold_for(call, tokens + 1)
        needed = any(run.mode == "strict" and run.spent + one_more > run.budget for run in call.chain)
        require(needed, "output limit lowered more than the budget asks", call, verdict)


def kept_out_by_holds(org, call):
    for meter, mode, limit in limits(org, call):
        if meter.held and not has_room(mode, meter.spent, meter.held, call.hold, limit) and meter.spent < limit:
            return True
    for earlier in org.waiters.values():  # under strict, a small call waits its turn behind a large one
        if earlier is call:
            break
        needed = earlier.hold or type(earlier.request) is Check
        for run in earlier.chain:
            too_large = run.mode == "strict" and run.held and run.spent + run.held + needed > run.budget
            if too_large and run in call.chain:
                return True
    return False


def judge_wait(org, call):
    require(kept_out_by_holds(org, call), "waiter starved", "no hold keeps it out", call)


def judge_refusal(org, call, verdict, now):
    """A refusal must be true, and of several that are, a run's comes first and then the key's."""
    given = verdict.code, verdict.scope, verdict.window
    closed = {CLOSED[run.state] for run in call.chain if run.state != "open"}
    if verdict.code == "invalid_api_key":
        true = call.key is None or call.key.revoked
    elif verdict.code == "invalid_run_parent":
        terms = call.request.run
        parent = org.runs.get(terms.parent_id)
        true = terms.parent_id and terms.id not in org.runs and (parent is None or len(parent.chain) >= 8)
    elif given == CLOSED["tripped"] and any(run.tripping for run in call.chain):
        true = True
    elif closed:
        true = given in closed
    elif verdict.code == "unbounded_request":
        true = is_strict(call) and call.request.quote.unbounded
    elif verdict.code == "budget_exceeded":
        reached = [
            (scope, cap.window) for scope, cap, meter in org.caps_over(call) if cap.armed and meter.certain >= cap.limit
        ]
        true = given[1:] in reached and verdict.scope == reached[0][0] and not is_free(call)
    elif verdict.code == "budget_unverifiable":
        hold = least_hold(call)
        true = any(
            meter.doubtful and not has_room(mode, meter.spent, 0, hold, limit)
            for meter, mode, limit in limits(org, call)
        )
    elif verdict.code == "budget_busy":
        call.hold = hold_for(call)
        waited = call.state != "new" and now >= call.deadline
        true = waited or (call.state == "new" and not org.policy.max_wait_seconds and kept_out_by_holds(org, call))
    else:
        true = False
    require(true, "refused without cause", call, verdict)


def queue(org, call, verdict, now):
    require(verdict.wait_seconds == org.policy.max_wait_seconds, "wrong wait", verdict, org.policy)
    call.state, call.deadline = "queued", now + verdict.wait_seconds * SECOND
    call.hold, call.queue = hold_for(call), (call.key, call.request.run.id, is_free(call))
    org.calls[call.id] = org.waiters[call.id] = call
    judge_wait(org, call)
