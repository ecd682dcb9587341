"""The routes under /runbreaker/v1: checks, holds and charges for spend that is not a model call, and runs."""

import hashlib
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Final
from urllib.parse import unquote

import msgspec
from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit, verdict_headers
from runbreaker.edge.bodies import read_body
from runbreaker.edge.caller import Caller
from runbreaker.edge.metrics import Metrics
from runbreaker.edge.refusals import quoted
from runbreaker.edge.run_headers import RUN_ID
from runbreaker.edge.spend_bodies import MAX_SPEND_BODY, AmountBody, ChargeBody, HoldBody, read_spend
from runbreaker.edge.traffic import Exchange
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.schemas.answers import Done, Report, Verdict
from runbreaker.schemas.commands import Bill, Charge, Check, Finish, Hold, Inspect, SettleHold
from runbreaker.schemas.fields import MAX_NAME
from runbreaker.schemas.money import format_usd

PREFIX: Final = "/runbreaker/v1/"
ROUTES: Final = "POST check, holds, holds/{id}/settle, charges and runs/{id}/finish, and GET runs/{id}"

Handler = Callable[[Exchange, Caller], Awaitable[web.StreamResponse]]

_IDEMPOTENCY_KEY: Final = re.compile(rf"[ -~]{{1,{MAX_NAME}}}")
_PROBLEMS: Final = {
    "not_found": refusals.NOT_FOUND,
    "conflict": refusals.CONFLICT,
    "forbidden": refusals.FORBIDDEN,
    "invalid": refusals.INVALID_BODY,
}


class Spend:
    def __init__(self, link: Link, metrics: Metrics) -> None:
        self._link = link
        self._metrics = metrics

    def route(self, method: str, path: str) -> Handler | None:
        """The handler for a raw path. A run's id may hold slashes, encoded or not."""
        match method, path.removeprefix(PREFIX).split("/"):
            case "POST", ["check"]:
                return self._check
            case "POST", ["holds"]:
                return self._hold
            case "POST", ["holds", hold_id, "settle"]:
                return partial(self._settle, unquote(hold_id))
            case "POST", ["charges"]:
                return self._charge
            case "POST", ["runs", *run_id, "finish"]:
                return partial(self._run, unquote("/".join(run_id)), True)
            case "GET", ["runs", *run_id]:
                return partial(self._run, unquote("/".join(run_id)), False)
        return None

    async def _check(self, exchange: Exchange, caller: Caller) -> web.Response:
        caller.require_run()
        await read_body(exchange, MAX_SPEND_BODY)
        verdict = Verdict(0, "admitted")
        if caller.limited:
            check = Check(org_id=caller.key.org_id, key_id=caller.key.id, run=caller.run, tags=caller.tags)
            verdict = await admit(exchange, self._link, self._metrics, check)
        return _admitted(caller, verdict, ok=True)

    async def _hold(self, exchange: Exchange, caller: Caller) -> web.Response:
        body = await read_spend(exchange, HoldBody)
        hold = Hold(org_id=caller.key.org_id, key_id=caller.key.id, amount=body.amount, ttl=body.ttl_seconds)
        return await self._spend(exchange, caller, hold, body)

    async def _charge(self, exchange: Exchange, caller: Caller) -> web.Response:
        body = await read_spend(exchange, ChargeBody)
        exchange.outlives_caller = True
        charge = Charge(org_id=caller.key.org_id, key_id=caller.key.id, amount=body.amount)
        return await self._spend(exchange, caller, charge, body)

    async def _spend(self, exchange: Exchange, caller: Caller, spend: Hold | Charge, body: ChargeBody) -> web.Response:
        caller.require_run()
        spend.run, spend.tags, spend.label = caller.run, caller.tags, body.label or ""
        if key := _idempotency_key(exchange.request):
            # Of what the request means, so that a repeat may be spelled otherwise.
            meaning = (spend.run.id, spend.amount, spend.label, spend.ttl if isinstance(spend, Hold) else None)
            spend.idempotency_key, spend.request_hash = key, hashlib.sha256(msgspec.json.encode(meaning)).hexdigest()
        verdict = await admit(exchange, self._link, self._metrics, spend)
        return _admitted(caller, verdict, id=verdict.call_id, amount_usd=format_usd(spend.amount), label=spend.label)

    async def _settle(self, hold_id: str, exchange: Exchange, caller: Caller) -> web.Response:
        amount = (await read_spend(exchange, AmountBody)).amount
        if not RUN_ID.fullmatch(hold_id):
            raise refusals.NOT_FOUND(problem=f"There is no hold {quoted(hold_id)}.")
        await self._ask(SettleHold(org_id=caller.key.org_id, key_id=caller.key.id, hold_id=hold_id, bill=Bill(amount)))
        return _json({"id": hold_id, "amount_usd": format_usd(amount)})

    async def _run(self, run_id: str, finish: bool, exchange: Exchange, caller: Caller) -> web.Response:
        await read_body(exchange, MAX_SPEND_BODY)
        org_id, answer = caller.key.org_id, None
        if RUN_ID.fullmatch(run_id):
            if finish:
                answer = await self._ask(Finish(org_id=org_id, key_id=caller.key.id, run_id=run_id))
            if not isinstance(answer, Report):
                answer = await self._ask(Inspect(org_id=org_id, run_ids=[run_id]))
        if not isinstance(answer, Report) or not answer.runs:
            raise refusals.NOT_FOUND(problem=f"There is no run {quoted(run_id)}. Its first call opens it.")
        run = answer.runs[0]
        return _json(
            {
                "id": run.id,
                "key_id": run.key_id,
                "state": run.state,
                "mode": run.mode,
                "parent_id": run.ancestors[0] if run.ancestors else None,
                "tags": run.tags,
                "budget_usd": format_usd(run.budget),
                "spent_usd": format_usd(run.spent),
                "held_usd": format_usd(run.held),
                "opened_at": _timestamp(run.opened_at),
                "expires_at": _timestamp(run.expires_at),
                "closed_at": _timestamp(run.closed_at) if run.closed_at else None,
            }
        )

    async def _ask(self, command: SettleHold | Finish | Inspect) -> Done | Report:
        try:
            answer = await self._link.ask(command)
        except LogUnavailableError as error:
            raise refusals.unverifiable(error, "The request is safe to repeat.") from None
        if isinstance(answer, Done) and answer.error:
            raise _PROBLEMS[answer.error](problem=answer.message)
        return answer


def _idempotency_key(request: web.BaseRequest) -> str:
    keys = set(request.headers.getall("idempotency-key", ()))
    if len(keys) > 1 or not all(map(_IDEMPOTENCY_KEY.fullmatch, keys)):
        raise refusals.INVALID_IDEMPOTENCY_KEY(most=MAX_NAME)
    return keys.pop() if keys else ""


def _admitted(caller: Caller, verdict: Verdict, **fields: object) -> web.Response:
    run = None
    if verdict.run_budget is not None:
        budget, spent = format_usd(verdict.run_budget), format_usd(verdict.run_spent)
        run = {"id": caller.run.id, "budget_usd": budget, "spent_usd": spent}
    return _json({**fields, "run": run}, verdict_headers(verdict))


def _json(body: object, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), headers=headers, content_type="application/json")


def _timestamp(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
