"""A model call from end to end: price it, have it admitted, relay it, settle it."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Final

from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit, verdict_headers
from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.call.departures import Departures
from runbreaker.edge.call.notes import CallNotes
from runbreaker.edge.call.relay import fault_of, read_whole, reply_headers, send_stream, send_whole
from runbreaker.edge.call.settlement import Settlement
from runbreaker.edge.http.aiohttp_internals import read_reply
from runbreaker.edge.http.bodies import read_body
from runbreaker.edge.http.traffic import Exchange, Interruption
from runbreaker.edge.refusals import RefusedError
from runbreaker.edge.settings import MIB
from runbreaker.edge.telemetry.metrics import Metrics, Outcome
from runbreaker.edge.upstream.posting import Reply
from runbreaker.edge.upstream.upstreams import Upload, Upstream, Upstreams
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.request import InvalidBodyError, PricedRequest
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit
from runbreaker.schemas.money import format_usd

# A model with no price is refused whatever the ledger says, so its receipt is not worth a long wait.
_UNPRICED_SECONDS: Final = 1.0

logger = logging.getLogger(__name__)


class Calls:
    def __init__(self, link: Link, upstreams: Upstreams, book: PriceBook, metrics: Metrics) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book
        self._metrics = metrics
        self._departures = Departures()

    async def serve(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        caller.require_run()
        upstream = self._upstreams.find(route)
        call = await self._read(route, exchange, caller)
        await self._departures.wait(caller)
        verdict = await self._admit(exchange, caller, call, route)
        settlement = Settlement(self._link, self._metrics, caller, call, verdict)
        try:
            # A plain call is billed whether or not anyone waits for it, so it is read to its end.
            exchange.outlives_caller = not call.stream
            body = call.upstream_body(verdict.output_limit, verdict.latest)
            settlement.upload = Upload(exchange, body, call.content_type)
            del body  # the upload lets it go once it is sent
            own = verdict_headers(verdict)
            if call.limit_changed:
                own["x-runbreaker-output-limit"] = str(verdict.output_limit)
            try:
                sending = self._upstreams.send(exchange, caller, upstream, route, settlement.upload, call.stream)
                opening = _open(sending, call, settlement, caller)
                if call.stream and call.input_unknown:
                    opening = self._past_a_hang_up(exchange, caller, call, settlement, opening)
                first = await opening
                reply, meter = exchange.reply, settlement.meter
                assert reply is not None
                body = b"" if meter is not None and meter.streamed else await read_whole(exchange, reply, first)
            except (Exception, asyncio.CancelledError) as error:
                if settlement.closed or (fault := fault_of(exchange, error)) is None:
                    raise
                raise await _unanswered(settlement, upstream, fault, own) from None

            headers = reply_headers(reply, own)
            if meter is not None and meter.streamed:
                return await self._stream(exchange, caller, call, settlement, reply, headers, first)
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

    async def _stream(
        self,
        exchange: Exchange,
        caller: Caller,
        call: PricedRequest,
        settlement: Settlement,
        reply: Reply,
        headers: CIMultiDict[str],
        first: bytes,
    ) -> web.StreamResponse:
        meter, report = settlement.meter, settlement.reports.report_news
        assert meter is not None
        try:
            return await send_stream(exchange, reply, headers, meter, settlement.settle_stream, first, report)
        except (asyncio.CancelledError, ConnectionError) as error:
            left = isinstance(error, ConnectionError) or exchange.interruption is Interruption.HUNG_UP
            if left and not settlement.closed:
                await self._departures.read_on(exchange, caller, call, settlement)
            raise

    async def _past_a_hang_up(
        self, exchange: Exchange, caller: Caller, call: PricedRequest, settlement: Settlement, opening: Awaitable[bytes]
    ) -> bytes:
        """Only its reply can tell what this call costs, so a hang-up does not cancel the wait for that."""
        task = asyncio.ensure_future(opening)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if exchange.interruption is Interruption.HUNG_UP and settlement.upload and settlement.upload.left:
                await self._departures.read_on(exchange, caller, call, settlement, task)
            raise
        finally:
            task.cancel()

    async def _read(self, route: Route, exchange: Exchange, caller: Caller) -> PricedRequest:
        body = await read_body(exchange, exchange.traffic.settings.max_body_mib * MIB, checked=False)
        try:
            call = PricedRequest(route, body, self._book, caller.org.prices, caller.org.entry.policy)
        except InvalidBodyError as error:
            raise refusals.INVALID_BODY(problem=error) from None
        if exchange.check_body is not None:
            # A prompt with a ceiling has all its input in the body, which saves searching it.
            await exchange.check_body(body, bool(call.quote.unbounded) or call.quote.free or "/images/" in route.path)
        return call

    async def _admit(self, exchange: Exchange, caller: Caller, call: PricedRequest, route: Route) -> Verdict:
        key = caller.key
        command = Admit(org_id=key.org_id, key_id=key.id, model=call.model, quote=call.quote)
        caller.notes = CallNotes(self._link, exchange, caller, command, call.take_conversation())
        caller.require_model(call.model)
        command.provider = route.upstream or route.provider.name
        return await self.admit(exchange, caller, command, None if call.priced else call)

    async def admit(
        self, exchange: Exchange, caller: Caller, command: Admit, unpriced: PricedRequest | None
    ) -> Verdict:
        """For a call or a batch. Under no armed limit, it goes ahead without the ledger's answer."""
        if caller.limited:
            if unpriced is not None:
                return await self._admit_unpriced(exchange, unpriced, command)
            return await admit(exchange, self._link, self._metrics, command)
        command.started = True
        try:
            self._link.begin(command)
        except LogUnavailableError as error:
            raise refusals.unverifiable(error) from None
        return Verdict(command.counter, "admitted", self._link.call_id(command.counter), command.quote.estimate)

    async def _admit_unpriced(self, exchange: Exchange, call: PricedRequest, command: Admit) -> Verdict:
        """The ledger gives the refusal, so that it has a receipt and an event. Without a ledger it is given here."""
        unpriced = refusals.MODEL_NOT_PRICED(param="model", problem=call.unpriced_message())
        if self._link.level(command.org_id) < 2:
            raise unpriced
        command.quote = replace(command.quote, unpriced=True)
        try:
            async with asyncio.timeout(_UNPRICED_SECONDS):
                return await admit(exchange, self._link, self._metrics, command)
        except TimeoutError:
            pass
        except RefusedError as refused:
            if refused.refusal is refusals.MODEL_NOT_PRICED:
                unpriced.headers |= refused.headers
            elif refused.refusal.status != 503:
                raise
        raise unpriced


async def _open(sending: Awaitable[Reply], call: PricedRequest, settlement: Settlement, caller: Caller) -> bytes:
    """Wait for the reply to begin, and give the settlement its meter. Returns what was read to choose that."""
    reply = await sending
    settlement.answered(reply.status, reply.headers)
    if reply.status >= 300:
        return b""
    content_type = reply.headers.get("content-type", "")
    first = await read_reply(reply) if call.is_unlabelled(content_type) else b""
    settlement.meter = call.meter(content_type, first, caller.notes.reply if caller.notes else None)
    settlement.meter.see_headers(reply.headers)
    return first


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
