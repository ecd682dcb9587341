"""Reads and prices a model call's request, and starts its state machine."""

import asyncio
from collections import defaultdict
from functools import partial
from time import monotonic

from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit_call
from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.call.abandoned import BRIEF_SECONDS, AbandonedStreams, caller_of
from runbreaker.edge.call.driver import HttpDriver
from runbreaker.edge.call.machine import Call, Setting
from runbreaker.edge.call.steps import Steps
from runbreaker.edge.http.bodies import read_body
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.objects.notes import background_note
from runbreaker.edge.objects.ownership import record_soon
from runbreaker.edge.settings import MIB, EdgeSettings
from runbreaker.edge.telemetry.metrics import Metrics
from runbreaker.edge.upstream.upstreams import Upstreams
from runbreaker.log.link import Link
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.request import InvalidBodyError, PricedRequest
from runbreaker.schemas.commands import Admit


class Calls:
    def __init__(
        self, settings: EdgeSettings, link: Link, upstreams: Upstreams, book: PriceBook, metrics: Metrics
    ) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book
        self._metrics = metrics
        self._setting = Setting(settings, AbandonedStreams(), monotonic)
        self._unbounded: defaultdict[tuple[str, str], dict[Call, asyncio.Future[None]]] = defaultdict(dict)

    async def serve(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        caller.require_run()
        upstream = self._upstreams.find(route)
        request = await self._price(route, exchange, caller)
        exchange.model = request.model
        caller.require_model(request.model)
        admit, limited = caller.admit(route, request.model, request.quote), caller.limited
        if request.background:
            admit.poll = background_note(route, exchange.request.query.get("api-version", ""), request)
        on_id = partial(record_soon, self._link, admit)
        steps = Steps(admit, request.take_conversation(), caller.secret, route.path, on_id)
        call = Call(request, admit, steps, upstream.title, limited, self._setting)
        unpriced = "" if request.priced else request.unpriced_message()
        ask = partial(admit_call, exchange, self._link, self._metrics, limited=limited, unpriced=unpriced)
        send = partial(self._upstreams.send, exchange, caller, upstream, route, stream=request.stream)
        driver = HttpDriver(call, exchange, self._link, self._metrics, ask, send, request.content_type)
        if self._unbounded:
            await self._wait_for_abandoned(admit)
        return await (self._run_unbounded(driver, call, admit) if request.quote.unbounded else driver.run())

    async def _price(self, route: Route, exchange: Exchange, caller: Caller) -> PricedRequest:
        body = await read_body(exchange, exchange.traffic.settings.max_body_mib * MIB, checked=False)
        try:
            request = PricedRequest(route, body, self._book, caller.org.prices, caller.org.entry.policy)
        except InvalidBodyError as error:
            raise refusals.INVALID_BODY(problem=error) from None
        if exchange.check_body is not None:
            # A prompt with a ceiling has all its input in the body, which saves searching it.
            quote = request.quote
            may_refer = bool(quote.unbounded) or quote.free or "/images/" in route.path
            await exchange.check_body(body, may_refer and not request.content_type.startswith("multipart/"))
        return request

    async def _wait_for_abandoned(self, admit: Admit) -> None:
        """A call with no ceiling may cost far more than it holds, so its caller's next call waits to learn that."""
        calls = self._unbounded.get(caller_of(admit), {})
        if endings := [ended for call, ended in calls.items() if call.reads_on]:
            await asyncio.wait(endings, timeout=BRIEF_SECONDS)

    async def _run_unbounded(self, driver: HttpDriver, call: Call, admit: Admit) -> web.StreamResponse:
        calls = self._unbounded[caller_of(admit)]
        calls[call] = asyncio.get_running_loop().create_future()
        try:
            return await driver.run()
        finally:
            calls.pop(call).set_result(None)
            if not calls:
                del self._unbounded[caller_of(admit)]
