"""A model call from end to end: price it, have it admitted, relay it, settle it."""

import asyncio
import logging

from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit, verdict_headers
from runbreaker.edge.bodies import read_body
from runbreaker.edge.caller import Caller
from runbreaker.edge.metrics import Metrics, Outcome
from runbreaker.edge.refusals import RefusedError
from runbreaker.edge.relay import fault_of, read_whole, reply_headers, send_stream, send_whole
from runbreaker.edge.settings import MIB
from runbreaker.edge.settlement import Settlement
from runbreaker.edge.traffic import Exchange, Interruption
from runbreaker.edge.upstreams import Upload, Upstream, Upstreams
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.providers.call import Call, InvalidBodyError
from runbreaker.providers.prices import PriceBook
from runbreaker.providers.provider import Route
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit
from runbreaker.schemas.money import format_usd

logger = logging.getLogger(__name__)


class Calls:
    def __init__(self, link: Link, upstreams: Upstreams, book: PriceBook, metrics: Metrics) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book
        self._metrics = metrics

    async def serve(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        caller.require_run()
        upstream = self._upstreams.find(route)
        call = await self._read(route, exchange, caller)
        verdict = await self._admit(exchange, caller, call)
        settlement = Settlement(self._link, self._metrics, caller, call, verdict)
        try:
            # A plain call is billed whether or not anyone waits for it, so it is read to its end.
            exchange.outlives_caller = not call.stream
            settlement.upload = Upload(exchange, call.upstream_body(verdict.output_limit))
            own = verdict_headers(verdict)
            if call.limit_changed:
                own["x-runbreaker-output-limit"] = str(verdict.output_limit)
            try:
                reply = await self._upstreams.send(exchange, caller, upstream, route, settlement.upload, call.stream)
                settlement.status = reply.status
                meter = call.meter(reply.headers.get("content-type", "")) if reply.status < 300 else None
                body = b"" if meter is not None and meter.streamed else await read_whole(exchange, reply)
            except (Exception, asyncio.CancelledError) as error:
                if (fault := fault_of(exchange, error)) is None:
                    raise
                raise await _unanswered(settlement, upstream, fault, own) from None

            headers = reply_headers(reply, own)
            settlement.meter = meter
            if meter is not None and meter.streamed:
                return await send_stream(exchange, reply, headers, meter, settlement.settle_stream)
            if meter is not None:
                meter.feed(body)
                meter.end()
            await settlement.settle("provider_error" if meter is None else "served")
            if settlement.cost is not None:
                headers["x-runbreaker-call-cost"] = format_usd(settlement.cost)
            return await send_whole(exchange, reply.status, headers, body)
        except InvalidBodyError as error:  # found only as the body was being rewritten
            settlement.close("invalid")
            raise refusals.INVALID_BODY(problem=error) from None
        finally:
            settlement.close(_cut_short(exchange))

    async def _read(self, route: Route, exchange: Exchange, caller: Caller) -> Call:
        body = await read_body(exchange, exchange.traffic.settings.max_body_mib * MIB)
        try:
            return Call(route, body, self._book, caller.org.prices, caller.org.entry.policy)
        except InvalidBodyError as error:
            raise refusals.INVALID_BODY(problem=error) from None

    async def _admit(self, exchange: Exchange, caller: Caller, call: Call) -> Verdict:
        key = caller.key
        call.take_conversation()
        command = Admit(
            org_id=key.org_id, key_id=key.id, run=caller.run, tags=caller.tags, model=call.model, quote=call.quote
        )
        if caller.limited:
            if not call.priced:
                raise refusals.MODEL_NOT_PRICED(param="model", problem=call.unpriced_message())
            return await admit(exchange, self._link, self._metrics, command)
        command.started = True
        try:
            self._link.begin(command)
        except LogUnavailableError as error:
            raise refusals.unverifiable(error) from None
        return Verdict(command.counter, "admitted", self._link.call_id(command.counter), call.quote.estimate)


async def _unanswered(settlement: Settlement, upstream: Upstream, fault: str, own: dict[str, str]) -> RefusedError:
    await settlement.settle("broken" if settlement.status else "unreachable")
    logger.warning("%s %s (call %s)", upstream.title, fault, own["x-runbreaker-call-id"])
    cost = "It may have billed the call, so an estimate was charged." if settlement.cost else "Nothing was charged."
    refused = refusals.UPSTREAM_UNREACHABLE(upstream=upstream.title, problem=fault, cost=cost)
    refused.headers |= own | {"x-runbreaker-call-cost": format_usd(settlement.cost or 0)}
    return refused


def _cut_short(exchange: Exchange) -> Outcome:
    transport = exchange.request.transport
    gone = transport is None or transport.is_closing() or exchange.interruption is Interruption.OVERDUE
    return "hung_up" if gone else "broken"
