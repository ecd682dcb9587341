"""Judges learned holds: large enough for what recent calls cost, and not much larger."""

from fractions import Fraction

from runbreaker.schemas.commands import Admit
from tests.simulation.auditor.state import require

RECENT = 16
MOST_MARGIN = 2


def learn(call, bill):
    """From a call's own bill. One that ended in an error says nothing of the next. A run starts from its key's."""
    request = call.request
    if type(request) is not Admit or request.batch:
        return
    exact = bool(bill.request_size)
    telling = bill.cost and request.quote.estimate and not bill.code and (exact or not bill.estimated)
    if not (telling or exact):
        return
    histories = [call.key.shares.setdefault(request.model, [])]
    if call.chain and (run := call.chain[0]).state == "open":
        histories.append(run.shares.setdefault(request.model, list(histories[0])))
        if exact:
            run.latest[request.model] = bill
    for shares in histories if telling else ():
        shares[:] = [*shares, Fraction(bill.cost, request.quote.estimate)][-RECENT:]


def judge_hold(step, call, hold):
    quote, model = call.request.quote.estimate, call.request.model
    shares = call.chain[0].shares.get(model, call.key.shares.get(model))
    usual = quote * min(max(shares), 1) if shares else quote
    step.seen["learned hold"] += hold < quote
    most = min(quote, MOST_MARGIN * usual + quote // 100_000 + 1)
    require(usual <= hold <= most, "wrong learned hold", call, hold, float(usual))


def judge_latest(call, verdict):
    bill, told = call.chain[0].latest.get(call.request.model), verdict.latest
    ours = bill and (bill.input_tokens, bill.output_tokens, bill.cache_read_tokens)
    theirs = told and (told.input_tokens, told.output_tokens, told.cache_read_tokens)
    require(ours == theirs, "wrong latest call", call, verdict)
