"""Routes that cost nothing and pass through. Fetching a background response is where its cost is learned."""

import asyncio
from contextlib import suppress

from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.bodies import read_body
from runbreaker.edge.caller import Caller
from runbreaker.edge.relay import fault_of, read_whole, reply_headers, send_stream, send_whole
from runbreaker.edge.settings import MIB
from runbreaker.edge.traffic import Exchange
from runbreaker.edge.upstreams import Upload, Upstreams
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.providers.call import fetch_meter
from runbreaker.providers.meter import Meter
from runbreaker.providers.prices import PriceBook
from runbreaker.providers.provider import Route
from runbreaker.schemas.commands import SettleHold


class FreeRoutes:
    def __init__(self, link: Link, upstreams: Upstreams, book: PriceBook) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book

    async def serve(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        upstream = self._upstreams.find(route)
        upload = await _read(exchange)
        meter = None
        try:
            reply = await self._upstreams.send(exchange, caller, upstream, route, upload, stream=False)
            if route.response_id and reply.status < 300:
                content_type, org = reply.headers.get("content-type", ""), caller.org
                meter = fetch_meter(content_type, route, self._book, org.prices, org.entry.policy)
            body = b"" if meter is not None and meter.streamed else await read_whole(exchange, reply)
        except (Exception, asyncio.CancelledError) as error:
            if (fault := fault_of(exchange, error)) is None:
                raise
            cost = "Nothing was charged."
            raise refusals.UPSTREAM_UNREACHABLE(upstream=upstream.title, problem=fault, cost=cost) from None

        headers = reply_headers(reply, {})
        if meter is not None:
            if meter.streamed:
                return await send_stream(exchange, reply, headers, meter, lambda: self._settle(route, caller, meter))
            meter.feed(body)
            meter.end()
            await self._settle(route, caller, meter)
        return await send_whole(exchange, reply.status, headers, body)

    async def _settle(self, route: Route, caller: Caller, meter: Meter) -> None:
        """The ledger charges a response once, however often it is fetched. Unanswered, the command is still sent."""
        if meter.settles:
            key = caller.key
            with suppress(LogUnavailableError):
                await self._link.ask(
                    SettleHold(org_id=key.org_id, key_id=key.id, response_id=route.response_id, bill=meter.bill())
                )


async def _read(exchange: Exchange) -> Upload | None:
    body = await read_body(exchange, exchange.traffic.settings.max_body_mib * MIB)
    return Upload(exchange, body) if body and exchange.request.method == "POST" else None
