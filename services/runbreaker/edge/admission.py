"""Asks the ledger whether something may be spent, and puts its verdict in the caller's terms."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Final

from runbreaker.edge import refusals
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.refusals.verdicts import refusal_of
from runbreaker.edge.telemetry.metrics import Metrics
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link, TooManyWaitingError
from runbreaker.schemas.answers import Done, Report, Stored, Verdict
from runbreaker.schemas.commands import (
    Admit,
    Charge,
    Check,
    CountRefusals,
    Finish,
    Hold,
    Inspect,
    LookUp,
    OpenRun,
    Own,
    SettleHold,
)
from runbreaker.schemas.money import format_usd

_CHARGE_ADVICE: Final = "The charge may still be recorded; repeat it with the same Idempotency-Key to be sure."
_PROBLEMS: Final = {
    "not_found": refusals.NOT_FOUND,
    "conflict": refusals.CONFLICT,
    "forbidden": refusals.FORBIDDEN,
    "invalid": refusals.INVALID_BODY,
    "invalid_token": refusals.INVALID_API_KEY,
}

_telling: Final[set[asyncio.Task[None]]] = set()  # the loop itself keeps no task alive


async def admit(
    exchange: Exchange, link: Link, metrics: Metrics, command: Admit | Check | Hold | Charge | OpenRun
) -> Verdict:
    """The verdict that lets the request go ahead. Anything short of that is a refusal: the edge fails closed."""
    began = monotonic()
    exchange.admitting = not isinstance(command, Charge)  # a charge never waits its turn
    try:
        verdict = await link.request(command)
    except LogUnavailableError as error:
        if isinstance(command, Charge):
            raise refusals.unverifiable(error, _CHARGE_ADVICE) from None
        raise refusals.unverifiable(error) from None
    except TooManyWaitingError as error:
        raise refusals.BUDGET_BUSY(cause=f"{error} at this edge") from None
    finally:
        exchange.admitting = False
    metrics.admission_took(monotonic() - began)
    if verdict.outcome == "admitted":
        return verdict
    refused = refusal_of(verdict)
    if verdict.code != "run_expired":
        refused.headers |= verdict_headers(verdict)
    raise refused


async def ask(link: Link, command: SettleHold | Finish | Inspect | Own | LookUp) -> Done | Report | Stored:
    """The answer to a command that needs no verdict. An error in it is a refusal."""
    try:
        answer = await link.ask(command)
    except LogUnavailableError as error:
        raise refusals.unverifiable(error, "The request is safe to repeat.") from None
    if isinstance(answer, Done) and answer.error:
        raise _PROBLEMS[answer.error](problem=answer.message)
    assert isinstance(answer, Done | Report | Stored)
    return answer


def tell(link: Link, command: Own | CountRefusals) -> None:
    """Send a command whose answer nobody waits for."""

    async def send() -> None:
        with suppress(LogUnavailableError):  # unanswered, it is still sent
            await link.ask(command)

    _telling.add(task := asyncio.create_task(send()))
    task.add_done_callback(_telling.discard)


def verdict_headers(verdict: Verdict) -> dict[str, str]:
    headers = {}
    if verdict.call_id:
        headers["x-runbreaker-call-id"] = verdict.call_id
        headers["x-runbreaker-call-hold"] = format_usd(verdict.hold)
    if verdict.run_budget is not None:
        headers["x-recovea-run-budget-effective"] = format_usd(verdict.run_budget)
        headers["x-runbreaker-run-spent"] = format_usd(verdict.run_spent)
        if verdict.clamp_reason:
            headers["x-recovea-run-clamp-reason"] = verdict.clamp_reason
    return headers
