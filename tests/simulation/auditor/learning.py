"""Judges learned holds by what they are for, however the ledger sizes them.

A hold would have covered a call like any of the last few, and is not much more than any call has cost.
"""

from collections import deque

from runbreaker.schemas.commands import Admit
from tests.simulation.auditor.state import require

LAST_FEW = 8
LONG_AGO = 32  # calls, after which a dear one must no longer count
MOST_MARGIN = 2


def note_bill(org, call, bill):
    """A call that failed, or whose counts were guessed, is no example of what calls cost."""
    request = call.request
    if type(request) is not Admit or request.batch:
        return
    exact, model, run = (
        bool(bill.request_size),
        request.model,
        call.chain[0] if call.chain and call.chain[0].state == "open" else None,
    )
    if run and exact:
        run.latest[model] = bill
    if bill.cost and request.quote.estimate and not bill.code and (exact or not bill.estimated):
        share = min(bill.cost / request.quote.estimate, 1)
        org.dearest[model] = max(org.dearest.get(model, 0), share)
        for owner in filter(None, (call.key, run)):
            owner.shares.setdefault(model, deque(maxlen=LONG_AGO)).append(share)


def judge_hold(step, org, call, hold, ceiling):
    quote, model, run = call.request.quote.estimate, call.request.model, call.chain[0]
    step.seen["learned hold"] += hold < quote
    if examples := run.shares.get(model) or (model not in run.latest and call.key.shares.get(model)):
        least = max(list(examples)[-LAST_FEW:])
        most = MOST_MARGIN * (max(examples) if len(examples) == LONG_AGO else org.dearest[model])
    else:
        least, most = model not in org.dearest, 1
    rounding = quote // 100_000 + 1
    require(
        min(quote * least - 1, ceiling) <= hold <= min(quote * most + rounding, quote),
        "wrong learned hold",
        call,
        hold,
        least,
    )


def judge_latest(call, verdict):
    bill, told = call.chain[0].latest.get(call.request.model), verdict.latest
    ours = bill and (bill.input_tokens, bill.output_tokens, bill.cache_read_tokens)
    theirs = told and (told.input_tokens, told.output_tokens, told.cache_read_tokens)
    require(ours == theirs, "wrong latest call", call, verdict)
