"""Files and batches at a provider, which cost nothing to handle. A caller sees and reaches only its own."""

import asyncio
from typing import Any, Final
from urllib.parse import parse_qsl, urlencode

import msgspec
from aiohttp import web
from msgspec import Struct

from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.objects.batches import read_bulk
from runbreaker.edge.objects.lost_batches import MOST_PAGES, PAGE_SIZE
from runbreaker.edge.objects.ownership import Ownership
from runbreaker.edge.objects.watcher import Watcher
from runbreaker.edge.upstream.posting import Reply
from runbreaker.edge.upstream.replies import ProviderFaultError, pass_on, read_whole, refusing_faults, send_whole
from runbreaker.edge.upstream.upstreams import Upload, Upstreams
from runbreaker.metering.batches import Batch
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.wire.body import UNREADABLE

_SETTLE_SECONDS: Final = 5.0

Thing = dict[str, Any]


class _Page(Struct):
    data: list[Thing]
    has_more: bool | None = None
    next_page: str | None = None


class _ProviderError(Exception):
    """Carries a reply that goes to the caller as it is."""

    def __init__(self, reply: Reply, body: bytes) -> None:
        self.reply = reply
        self.body = body


class Files:
    def __init__(self, upstreams: Upstreams, ownership: Ownership, watcher: Watcher) -> None:
        self._upstreams = upstreams
        self._ownership = ownership
        self._watcher = watcher

    async def serve(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        upstream = self._upstreams.find(route)
        if route.object_id:
            await self._ownership.require(caller, route.object_id)
        with refusing_faults(exchange, upstream):
            try:
                if route.role == "download":  # results may run to gigabytes
                    return await pass_on(exchange, await self._send(route, exchange, caller))
                reply, document = await (self._list if route.role == "list" else self._one)(route, exchange, caller)
                body = msgspec.json.encode(document)
            except _ProviderError as error:
                reply, body = error.reply, error.body
            except UNREADABLE:
                raise ProviderFaultError("sent a reply that is not as its API describes") from None
        return await send_whole(exchange, reply, body)

    async def _send(self, route: Route, exchange: Exchange, caller: Caller, upload: Upload | None = None) -> Reply:
        reply = await self._upstreams.send(exchange, caller, self._upstreams.find(route), route, upload, stream=False)
        if reply.status >= 300 or reply.status == 204:
            raise _ProviderError(reply, await read_whole(exchange, reply))
        return reply

    async def _one(self, route: Route, exchange: Exchange, caller: Caller) -> tuple[Reply, Thing]:
        upload = None
        if route.role == "upload":
            upload = Upload(exchange, await read_bulk(exchange), exchange.request.headers.get("content-type", ""))
            exchange.outlives_caller = True  # or the file would be nobody's
        elif route.role == "delete":
            await self._watcher.settle_before_deleting(caller.org, route, route.object_id)
        reply = await self._send(route, exchange, caller, upload)
        thing = msgspec.json.decode(await read_whole(exchange, reply), type=Thing)
        if route.role == "upload":
            await self._ownership.record(caller, _id_of(thing))
        elif route.role == "delete":
            await self._ownership.forget(caller.key, route.object_id)
        else:
            await self._show(route, exchange.request, caller, [thing])
        return reply, thing

    async def _list(self, route: Route, exchange: Exchange, caller: Caller) -> tuple[Reply, Thing]:
        """An SDK stops at an empty page, so the provider's pages are read until they fill one of the caller's."""
        query = dict(parse_qsl(caller.query))
        rest = [pair for pair in parse_qsl(caller.query) if pair[0].startswith("ids")]  # these repeat
        backwards = "before_id" in query
        found: list[Thing] = []
        size = 0
        for _ in range(MOST_PAGES):
            reply = await self._send(route, exchange, caller)
            document = msgspec.json.decode(await read_whole(exchange, reply), type=Thing)
            page = msgspec.convert(document, _Page)
            things = page.data[::-1] if backwards else page.data
            own = await self._ownership.reachable(caller, map(_id_of, things))
            found += [thing for thing in things if thing["id"] in own]
            size = size or len(things)
            more = bool(things and (page.has_more or page.next_page))
            # A page that a token names cannot be cut, so there the first that is not empty is enough.
            if not more or len(found) >= (1 if page.next_page else size):
                break
            if page.next_page:
                query["page"] = page.next_page
            else:
                query |= {
                    "before_id" if backwards else route.provider.cursor: things[-1]["id"],
                    "limit": f"{PAGE_SIZE}",
                }
            caller.query = urlencode([*(pair for pair in query.items() if pair not in rest), *rest])
        else:
            more = False
        shown = found[:size][::-1] if backwards else found[:size]
        await self._show(route, exchange.request, caller, shown)
        ends = {
            "has_more": more or len(found) > size,
            "next_page": page.next_page if more else None,
            "first_id": shown[0]["id"] if shown else None,
            "last_id": shown[-1]["id"] if shown else None,
        }
        return reply, document | {"data": shown} | {name: end for name, end in ends.items() if name in document}

    async def _show(self, route: Route, request: web.BaseRequest, caller: Caller, things: list[Thing]) -> None:
        """Makes the results of each batch that has ended reachable, and gives its charge a moment to come first."""
        if "/batches" not in route.path:
            return
        ended = [batch for thing in things if (batch := msgspec.convert(thing, Batch)).ended]
        files = [file for batch in ended for file in batch.files]
        known, pending = await self._ownership.reachable(caller, files), caller.org.batches
        for batch in ended:
            await self._ownership.inherit_files(caller.key, batch.id, set(batch.files) - known)
        if looks := [self._watcher.look(pending[batch.id]) for batch in ended if batch.id in pending]:
            await asyncio.wait(looks, timeout=_SETTLE_SECONDS)
        batches = request.path[: request.path.rindex("/batches")] + "/batches"
        for thing in things:
            if thing.get("results_url"):  # Anthropic's SDK would take the runbreaker key there
                thing["results_url"] = own_url(request, f"{batches}/{thing['id']}/results")


def _id_of(thing: Thing) -> str:
    return msgspec.convert(thing.get("id"), str)


def own_url(request: web.BaseRequest, path: str) -> str:
    """This path of the edge's as the caller knows it, perhaps through a proxy."""

    def forwarded(name: str, own: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", own).partition(",")[0].strip()

    origin = f"{forwarded('proto', request.scheme)}://{forwarded('host', request.host)}"
    return f"{origin}{forwarded('prefix', '')}{path}"
