"""What a run's and a key's calls on a model usually cost, from which a learned hold is sized."""

from typing import Final

from runbreaker.ledger.state.partition import Path
from runbreaker.ledger.state.rows import Call, Usual
from runbreaker.schemas.answers import Latest
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.fields import WHOLE

CALLS_KEPT: Final = 16
MARGIN: Final = 1_250_000  # millionths
_RUN_MODELS: Final = 8
_KEY_MODELS: Final = 32


def learned_hold(path: Path, call: Call) -> int:
    """The quote, scaled by the largest share of its quote that a recent call cost. Never more than the quote."""
    estimate = call.quote.estimate
    usual = _find(path.runs[0].usual, call.model) or _find(path.key.usual, call.model)
    if usual is None or not usual.shares:
        return estimate
    return min(estimate, -(-estimate * max(usual.shares) * MARGIN // WHOLE**2))


def latest(path: Path, call: Call) -> Latest | None:
    usual = _find(path.runs[0].usual, call.model)
    return usual.latest if usual else None


def learn(path: Path, call: Call, bill: Bill) -> None:
    """A call that failed or was cut short says nothing of what the next will cost."""
    telling = bill.cost and call.quote.estimate and not bill.code and (bill.request_size or not bill.estimated)
    if call.batch or not (telling or bill.request_size):
        return
    usuals = [_use(path.key.usual, call.model, _KEY_MODELS, [])]
    if path.runs and path.runs[0].state == "open":
        usuals.append(of_run := _use(path.runs[0].usual, call.model, _RUN_MODELS, usuals[0].shares))
        if bill.request_size:
            of_run.latest = Latest(
                bill.input_tokens,
                bill.output_tokens,
                bill.cache_read_tokens,
                bill.cache_write_tokens,
                bill.request_size,
            )
    if telling:
        share = min(-(-bill.cost * WHOLE // call.quote.estimate), WHOLE)
        for usual in usuals:
            usual.shares.append(share)
            del usual.shares[:-CALLS_KEPT]


def _find(usuals: list[Usual], model: str) -> Usual | None:
    for usual in usuals:
        if usual.model == model:
            return usual
    return None


def _use(usuals: list[Usual], model: str, most: int, first_shares: list[int]) -> Usual:
    """The model's figures, moved to the front. The model that has gone unused longest makes room."""
    if usuals and usuals[0].model == model:
        return usuals[0]
    usual = _find(usuals, model) or Usual(model, list(first_shares))
    usuals[:] = [usual, *(other for other in usuals if other is not usual)][:most]
    return usual
