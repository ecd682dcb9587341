"""What a run's and a key's calls on a model usually cost, from which a learned hold is sized."""

from typing import Final

from runbreaker.ledger.state.partition import Path
from runbreaker.ledger.state.rows import Call, CostHistory
from runbreaker.schemas.answers import Latest
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.fields import WHOLE

CALLS_KEPT: Final = 16
MARGIN: Final = 1_250_000  # millionths
_RUN_MODELS: Final = 8
_KEY_MODELS: Final = 32


def learned_hold(path: Path, call: Call) -> int:
    """The quote, scaled by the largest ratio of cost to quote among recent calls. Never more than the quote."""
    estimate = call.quote.estimate
    history = _find(path.runs[0].costs, call.model) or _find(path.key.costs, call.model)
    if history is None or not history.ratios:
        return estimate
    return min(estimate, -(-estimate * max(history.ratios) * MARGIN // WHOLE**2))


def latest(path: Path, call: Call) -> Latest | None:
    history = _find(path.runs[0].costs, call.model)
    return history.latest if history else None


def learn(path: Path, call: Call, bill: Bill) -> None:
    """A call that failed or was cut short says nothing of what the next will cost."""
    typical = bill.cost and call.quote.estimate and not bill.code and (bill.request_size or not bill.estimated)
    if call.batch or not (typical or bill.request_size):
        return
    histories = [_use(path.key.costs, call.model, _KEY_MODELS, [])]
    if path.runs and path.runs[0].state == "open":
        histories.append(of_run := _use(path.runs[0].costs, call.model, _RUN_MODELS, histories[0].ratios))
        if bill.request_size:
            of_run.latest = Latest(
                bill.input_tokens,
                bill.output_tokens,
                bill.cache_read_tokens,
                bill.cache_write_tokens,
                bill.request_size,
            )
    if typical:
        ratio = min(-(-bill.cost * WHOLE // call.quote.estimate), WHOLE)
        for history in histories:
            history.ratios.append(ratio)
            del history.ratios[:-CALLS_KEPT]


def _find(histories: list[CostHistory], model: str) -> CostHistory | None:
    for history in histories:
        if history.model == model:
            return history
    return None


def _use(histories: list[CostHistory], model: str, most: int, first_ratios: list[int]) -> CostHistory:
    """The model's figures, moved to the front. The model that has gone unused longest makes room."""
    if histories and histories[0].model == model:
        return histories[0]
    history = _find(histories, model) or CostHistory(model, list(first_ratios))
    histories[:] = [history, *(other for other in histories if other is not history)][:most]
    return history
