"""Follows each request through its verdicts. Whether a verdict is right is for `admission` to say."""

from runbreaker.schemas.commands import Charge, Check, Hold
from tests.simulation.auditor import admission, announcements
from tests.simulation.auditor.books import SECOND, require


def follow_waiters(step, org):
    """In the order of their arrival, so that each is judged by the room that those before it left."""
    queues = set()  # behind one that rightly waits, all with the same key and run must wait too
    for call in list(org.waiters.values()):
        verdict = step.verdicts.pop(call.id, None)
        if verdict is not None:
            _follow(step, org, call, verdict)
        elif call.queue not in queues and not call.forsaken:
            admission.judge_wait(org, call)
            queues.add(call.queue)


def follow_request(step, org, call):
    verdict = step.verdicts.pop(call.id, None)
    require(verdict, "no answer", call)
    if call.state == "over":  # a charge, which has had its receipt
        require(verdict.outcome == "admitted", "charged though refused", call, verdict)
    else:
        _follow(step, org, call, verdict)


def follow_confirm(step, org, call):
    if call and call.state == "offered":
        follow_request(step, org, call)


def follow_the_rest(step, org):
    """Any other verdict may only refuse, or repeat what is true."""
    for call_id, verdict in step.verdicts.items():
        call = org.calls.get(call_id) if org else None
        if verdict.outcome != "refused":
            require(call and call.state in ("held", "timed"), "answered twice, or without a hold", call, verdict)


def _follow(step, org, call, verdict):
    step.seen[verdict.code or verdict.outcome] += 1
    first, request = org.first_with_key(call, step.now), call.request
    if verdict.outcome == "refused" and call.key:
        announcements.judge_refusal(step, call, verdict)
    if first and verdict.outcome != "queued" and verdict.code in ("", "idempotency_conflict"):
        same = first.request.request_hash == request.request_hash
        answered = verdict.call_id == first.id and not verdict.code if same else verdict.code
        require(answered, "idempotency key took effect twice", first, call, verdict)
        first.shared |= same
        step.seen["idempotent repeat"] += 1
        org.release(call)
    elif type(request) is Charge and verdict.code not in ("invalid_api_key", "invalid_run_parent"):
        require(False, "spend without a receipt", call, verdict)
    elif verdict.outcome == "queued":
        admission.queue(org, call, verdict, step.now)
    elif verdict.outcome == "refused":
        admission.judge_refusal(org, call, verdict, step.now)
        org.release(call)
    elif call.state == "offered":
        admission.judge_right(call, verdict, step.now)
        _go_ahead(step, org, call)
    else:
        unconfirmed = call.state == "queued" and verdict.outcome == "admitted" and type(request) is not Check
        require(not unconfirmed, "a waiter went ahead unconfirmed", call, verdict)
        admission.judge_admission(org, call, verdict, step.now)
        announcements.judge_shadows(step, org, call)
        org.waiters.pop(call.id, None)
        org.place(call, verdict.hold, "offered")
        step.touched += call.chain
        if verdict.outcome == "admitted":
            _go_ahead(step, org, call)


def _go_ahead(step, org, call):
    if type(call.request) is Check:
        org.release(call)
    elif type(call.request) is Hold:
        org.remember_key(call, step.now)
        call.state, call.deadline = "timed", step.age + call.request.ttl * SECOND
    else:
        call.state = "held"
