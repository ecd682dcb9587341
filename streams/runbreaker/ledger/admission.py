"""A request's way to its verdict: admitted, refused, or queued until it is one of the two."""

from typing import Any, Final

from runbreaker.ledger import caps, holds, runs
from runbreaker.ledger.book import Book, Path
from runbreaker.ledger.limits import Grant, Refusal, Wait, barred, decide, headroom
from runbreaker.ledger.rows import Call, Key, Org, Reference, in_order
from runbreaker.ledger.waiting import cap_scope
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit, Bill, Charge, Check, Hold, Quote
from runbreaker.schemas.fields import call_id_of

_NOTHING: Final = Quote(0)
_LAST_TICKET: Final = 2**63


def request(book: Book, org: Org, key: Key, command: Admit | Check | Hold | Charge) -> None:
    call, path = _call_of(book, command), Path(org, key, [])
    if call.id in book.calls.rows:  # a repeat so late that its sender is forgotten, though its hold is not
        return
    call.tags = in_order(command.tags | key.entry.tags)
    if isinstance(command, Admit) and command.started:
        _start(book, path, call)
        return
    if key.entry.revoked_at:
        _refuse(book, path, call, Refusal("invalid_api_key"))
        return
    if call.idempotency_key and _answer_repeat(book, _existing_path(book, path, command.run.id), call):
        return
    if command.run.id:
        try:
            run = runs.enter(book, org, key, command)
        except runs.BadParentError as error:
            _refuse(book, path, call, Refusal("invalid_run_parent", str(error)))
            return
        path = Path(org, key, book.lineage(run))
        call.run_id, call.clamp_reason = run.id, runs.clamp_reason(run, command.run.budget)
        call.tags = in_order(run.tags | call.tags)
    if isinstance(command, Charge):
        holds.settle(book, call, Bill(command.amount))
        _remember(book, call)
        _answer(book, path, call, "admitted")
        return
    serve_waiting(book)  # a lowered budget may have moved older calls, and they go first
    _examine(book, path, call)


def confirm(book: Book, org_id: str, counter: int) -> None:
    call = book.calls.rows.get(call_id_of(book.sender, counter))
    if call is None or call.org_id != org_id:
        detail = "The call's turn lapsed before the gateway could take it."
        book.answer(book.sender, Verdict(counter, "refused", code="budget_unverifiable", detail=detail))
    elif call.phase == "offered":
        path = book.path(call.org_id, call.key_id, call.run_id)
        _expire(book, path)
        if call.idempotency_key and _answer_repeat(book, path, call):
            return
        if refusal := barred(path):
            _refuse(book, path, call, refusal)
        else:
            _admit(book, path, call)


def serve_waiting(book: Book) -> None:
    """Examine the heads that something has stirred, oldest first."""
    while (call_id := book.waiting.stirred.pop(_LAST_TICKET)) is not None:
        call = book.calls.rows[call_id]
        path = book.path(call.org_id, call.key_id, call.run_id)
        if call.deadline <= book.head.now:
            _time_out(book, path, call)
        elif not (call.idempotency_key and _answer_repeat(book, path, call)):
            _examine(book, path, call)


def wait_ended(book: Book, call: Call) -> None:
    """Its time is up, or the window of the cap that it waits for has rolled over."""
    if call.deadline <= book.head.now:
        _time_out(book, book.path(call.org_id, call.key_id, call.run_id), call)
    else:
        book.waiting.stirred.set(call.id, call.ticket)


def _call_of(book: Book, command: Admit | Check | Hold | Charge) -> Call:
    book.head.tickets += 1
    sender, counter = book.sender, command.counter
    call_id, ticket = call_id_of(sender, counter), book.head.tickets
    call = Call(call_id, sender, counter, "check", command.org_id, command.key_id, "", {}, _NOTHING, ticket)
    if isinstance(command, Admit):
        call.kind, call.quote, call.model = "call", command.quote, command.model
    elif not isinstance(command, Check):
        call.kind, call.ttl = ("hold", command.ttl) if isinstance(command, Hold) else ("charge", 0)
        call.quote, call.label = Quote(command.amount, command.amount), command.label
        if command.idempotency_key:
            call.idempotency_key = f"{command.org_id}/{command.key_id}/{command.idempotency_key}"
            call.request_hash = command.request_hash
    return call


def _existing_path(book: Book, path: Path, run_id: str) -> Path:
    run = book.runs.get(f"{path.org.entry.org_id}/{run_id}")
    return path._replace(runs=book.lineage(run)) if run else path


def _examine(book: Book, path: Path, call: Call) -> None:
    _expire(book, path)
    decision = decide(book, path, call)
    if isinstance(decision, Grant):
        _grant(book, path, call, decision)
    elif isinstance(decision, Wait):
        _queue(book, path, call, decision.scope)
    else:
        _refuse(book, path, call, decision)


def _expire(book: Book, path: Path) -> None:
    for run in path.runs:
        runs.expire_if_due(book, path.org, run)


def _start(book: Book, path: Path, call: Call) -> None:
    """The call has gone already, under no armed limit. It is held so that it lapses if its edge dies."""
    _record_shadows(book, path, call)
    holds.place(book, path, call, min(call.quote.estimate, headroom(path)))
    call.phase = "admitted"
    holds.keep(book, call)


def _grant(book: Book, path: Path, call: Call, grant: Grant) -> None:
    _record_shadows(book, path, call)
    if call.kind == "check":
        holds.release(book, path, call)
        _answer(book, path, call, "admitted")
        return
    call.output_limit, call.loose = grant.output_limit, grant.loose
    holds.place(book, path, call, grant.hold)
    if call.phase == "new":
        _admit(book, path, call)
        return
    # Its edge may have died while it waited. Until it confirms, it lapses free.
    book.waiting.leave(call)
    book.waits_ending.discard(call.id)
    call.phase = "offered"
    holds.keep(book, call)
    _answer(book, path, call, "offered")


def _admit(book: Book, path: Path, call: Call) -> None:
    if call.kind == "hold":
        holds.detach(book, call, call.ttl)
        _remember(book, call)
        book.record_call(path, call, "held", hold=call.hold)
    else:
        call.phase = "admitted"
        holds.keep(book, call)
    _answer(book, path, call, "admitted")


def _queue(book: Book, path: Path, call: Call, scope: str) -> None:
    if call.phase == "new":
        seconds = path.org.entry.policy.max_wait_seconds
        if not seconds:
            _refuse(book, path, call, Refusal("budget_busy"))
            return
        call.phase, call.deadline = "waiting", book.head.now + seconds * 1000
        book.waiting.join(call, path.runs[0].ancestors if path.runs else ())
        _answer(book, path, call, "queued", wait_seconds=seconds)
    call.due = call.deadline
    if book.waiting.is_head(call):
        book.waiting.park(call, scope)
        if scope == cap_scope(call.org_id):
            call.due = min(call.due, path.org.account.rolls_at)
        elif scope == cap_scope(call.org_id, call.key_id):
            call.due = min(call.due, path.key.account.rolls_at)
    book.waits_ending.set(call.id, call.due)
    holds.keep(book, call)


def _time_out(book: Book, path: Path, call: Call) -> None:
    _expire(book, path)
    _refuse(book, path, call, barred(path) or Refusal("budget_busy"))


def _refuse(book: Book, path: Path, call: Call, refusal: Refusal) -> None:
    holds.release(book, path, call)
    call.hold, call.output_limit = 0, None
    event = scope = window = ""
    detail = {"reason": refusal.detail} if refusal.detail else {}
    if refusal.run is not None:
        own = path.runs[0]
        if refusal.run.state == "open":
            runs.close(book, path.org, refusal.run, "tripped", code="no_room")
        if refusal.code == "budget_exceeded":
            scope = window = detail["scope"] = detail["window"] = "run"
        if refusal.run is not own:
            detail["ancestor"] = refusal.run.id
        if not own.refused:
            own.refused, event = True, "run.refused"
    elif refusal.standing is not None:
        caps.announce_reached(book, path.org, refusal.standing)
        scope, window, detail = refusal.standing.scope, refusal.standing.cap.window, refusal.standing.detail
    book.record_call(path, call, "refused", code=refusal.code, event=event, detail=detail)
    _answer(book, path, call, "refused", code=refusal.code, scope=scope, window=window, detail=refusal.detail)


def _record_shadows(book: Book, path: Path, call: Call) -> None:
    for holder in path.key, path.org:
        if call.quote.free or not holder.entry.caps:
            continue
        for standing in caps.standings(book, path.org, holder):
            if not standing.cap.armed and standing.certain >= standing.cap.limit:
                caps.announce_reached(book, path.org, standing)
                book.record_call(path, call, "would_refuse", code="budget_exceeded", detail=standing.detail)
                return


def _remember(book: Book, call: Call) -> None:
    if call.idempotency_key:
        book.idempotency.put(call.idempotency_key, Reference(0, call.id, call.request_hash, call.hold))


def _answer_repeat(book: Book, path: Path, call: Call) -> bool:
    """Whether the call's idempotency key was used before. If so, the call has now been answered."""
    first = book.idempotency.get(call.idempotency_key)
    if first is None:
        return False
    if first.request_hash != call.request_hash:
        _refuse(book, path, call, Refusal("idempotency_conflict"))
        return True
    holds.release(book, path, call)
    if held := book.calls.rows.get(first.call_id):
        held.repeated = True
        book.calls.put(held.id, held)
    elif booking := book.bookings.get(first.call_id):
        booking.call.repeated = True
    call.id, call.hold = first.call_id, first.hold
    _answer(book, path, call, "admitted")
    return True


def _answer(book: Book, path: Path, call: Call, outcome: Any, **fields: Any) -> None:
    verdict = Verdict(call.counter, outcome, call.id, call.hold, call.output_limit, call.loose, **fields)
    if path.runs:
        run = path.runs[0]
        verdict.run_budget, verdict.run_spent, verdict.clamp_reason = run.budget, run.spent, call.clamp_reason
    book.answer(call.sender, verdict)
