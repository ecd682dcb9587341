"""Judges who may go ahead, and who must wait."""

from runbreaker.schemas.commands import Admit, Check, Hold, Spend
from tests.simulation.auditor import learning
from tests.simulation.auditor.state import SECOND, require

LEAST_OUTPUT = 256


def is_model_call(call):
    return type(call.request) is Admit


def is_batch(call):
    return is_model_call(call) and call.request.batch


def is_paused(call):
    return any(run.paused for run in call.chain)


def token_has_ended(call):
    token = call.request.token
    return token is not None and not next(run for run in call.chain if run.id == token.run_id).usable


def is_strict(call):
    return any(run.mode == "strict" for run in call.chain)


def is_free(call):
    return type(call.request) is Admit and call.request.quote.free


def hold_for(call, tokens=None):
    """What the call holds; under strict, with an output limit of `tokens`, or else its own."""
    request = call.request
    if type(request) is not Admit:
        return request.amount if isinstance(request, Spend) else 0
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
        require(not 0 < run.expires_at <= now or "run.expired" in run.announced, "run did not expire", call, verdict)
    require(call.key.works_at(now), "call with a key that has ended", call, verdict)


def judge_admission(step, org, call, verdict):
    judge_right(call, verdict, step.now)
    require(not is_paused(call), "call on a paused run", call, verdict)
    request, batch, over = call.request, is_batch(call), limits(org, call)
    if is_model_call(call):
        require(all(not 0 < run.max_calls <= run.calls for run in call.chain), "call past max_calls", call)
    for meter, mode, limit in over:
        whole = meter.spent + meter.held + verdict.hold <= limit
        fits = whole if batch else has_room(mode, meter.spent, meter.held, verdict.hold, limit)
        require(fits, "admitted without room", call, meter)
    if is_model_call(call) and call.chain and call.chain[0].holds == "learned" and not batch and not is_strict(call):
        learning.judge_hold(step, org, call, verdict.hold)
    else:
        require(verdict.hold == hold_for(call, verdict.output_limit), "wrong hold", call, verdict)
    if is_model_call(call):
        _judge_output_limit(call, verdict)
        if any(mode == "loose" for _, mode, _ in over) and not batch:
            require(verdict.loose, "a loose limit was not announced", call, verdict)
    elif type(request) is Hold and org.level > 1:
        caps = [cap for _, cap, _ in org.caps_over(call) if cap.armed]
        require(all(verdict.hold <= cap.limit for cap in caps), "hold above a cap's whole limit", call, caps)
    if call.chain:
        run = call.chain[0]
        require((verdict.run_budget, verdict.run_spent) == (run.budget, run.spent), "wrong figures", verdict, run)
        if call.state == "new":
            clamped = (request.run.budget or 0) > run.budget
            require(bool(verdict.clamp_reason) == clamped, "wrong clamp reason", call, verdict)
    if type(request) is not Check and not is_free(call) and not batch:
        _judge_turn(org, call)


def _judge_turn(org, call):
    for earlier in org.waiters.values():
        if earlier is call:
            return
        same_limits = earlier.chain == call.chain and org.accounts_over(earlier) == org.accounts_over(call)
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
    require(not is_batch(call), "a batch waited", call)
    require(is_paused(call) or kept_out_by_holds(org, call), "waiter starved", "no hold keeps it out", call)


def queue(org, call, verdict, now):
    require(verdict.wait_seconds == org.policy.max_wait_seconds, "wrong wait", verdict, org.policy)
    call.state, call.deadline = "queued", now + verdict.wait_seconds * SECOND
    call.hold, call.queue = hold_for(call), (call.key, *call.chain[:1], is_free(call))
    if call.level > 1:
        call.queue += tuple(sorted(call.tags.items()))
    org.calls[call.id] = org.waiters[call.id] = call
    judge_wait(org, call)
