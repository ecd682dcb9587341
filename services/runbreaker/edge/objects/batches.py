"""Submits a batch: prices all of its requests, has the whole hold admitted, and leaves it to be watched."""

import asyncio
from contextlib import suppress
from typing import Final

import aiohttp
import msgspec
from aiohttp import web
from msgspec.structs import replace

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit_call
from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.http.bodies import read_body
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.objects.ownership import Ownership, names_for
from runbreaker.edge.refusals.verdicts import verdict_headers
from runbreaker.edge.settings import MIB
from runbreaker.edge.telemetry.metrics import Metrics, Outcome
from runbreaker.edge.upstream.lines import Turns, lines_of
from runbreaker.edge.upstream.replies import ProviderFaultError, fault_of, read_whole, refusing_faults, send_whole
from runbreaker.edge.upstream.upstreams import Upload, Upstream, Upstreams
from runbreaker.log.link import Link
from runbreaker.metering.apis.references import further_models
from runbreaker.metering.batches import BatchQuote, BatchRecord, body_of, decode_batch, read_submission
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.wire.body import UNREADABLE, InvalidBodyError
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Bill, Defer, Settle
from runbreaker.schemas.money import format_usd

_DAY_SECONDS: Final = 86_400
_BODIES_IN_BULK: Final = 4  # which by default makes the 256 MB that Anthropic allows a batch


async def read_bulk(exchange: Exchange) -> bytes:
    """A file or a batch. What it names is checked request by request, once it is submitted."""
    return await read_body(exchange, _BODIES_IN_BULK * exchange.traffic.settings.max_body_mib * MIB, checked=False)


class Batches:
    def __init__(
        self, link: Link, upstreams: Upstreams, book: PriceBook, metrics: Metrics, ownership: Ownership
    ) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book
        self._metrics = metrics
        self._ownership = ownership

    async def submit(self, route: Route, exchange: Exchange, caller: Caller) -> web.StreamResponse:
        caller.require_run()
        upstream = self._upstreams.find(route)
        body = await read_bulk(exchange)
        try:
            note, total = await self._price(route, exchange, caller, upstream, body)
        except InvalidBodyError as error:
            raise refusals.INVALID_BODY(problem=error) from None
        command = caller.admit(route, total.model, total.quote())
        command.batch, unpriced = True, total.unpriced.unpriced_message() if total.unpriced else ""
        verdict = await admit_call(
            exchange, self._link, self._metrics, command, limited=caller.limited, unpriced=unpriced
        )
        note.model, note.hold = total.model if len(total.models) == 1 else "", verdict.hold
        return await self._send(route, exchange, caller, upstream, Upload(exchange, body), note, verdict)

    async def _price(
        self, route: Route, exchange: Exchange, caller: Caller, upstream: Upstream, body: bytes
    ) -> tuple[BatchRecord, BatchQuote]:
        submission, note = read_submission(route, body, exchange.request.query.get("api-version", ""))
        total = BatchQuote(note, self._book, caller.org.prices, caller.org.entry.policy)
        if submission.input_file_id:
            await self._ownership.require(caller.key, submission.input_file_id)
            await self._add_file(exchange, caller, upstream, note, submission.input_file_id, total)
        else:
            turns = Turns()
            for index, request in enumerate(submission.requests or ()):
                try:
                    await self._add(total, caller, bytes(request.params))
                except InvalidBodyError as error:
                    raise InvalidBodyError(f"requests[{index}].params: {error}") from None
                await turns.give_way()
        for model in total.models:
            caller.require_model(model)
        return note, total

    async def _add_file(
        self, exchange: Exchange, caller: Caller, upstream: Upstream, note: BatchRecord, file_id: str, total: BatchQuote
    ) -> None:
        """The submission has no prompt and no model, so the file is read back from the provider."""
        with refusing_faults(exchange, upstream):
            try:
                async with self._upstreams.fetch(note.to_file(file_id), note.api_version) as reply:
                    async for number, line in lines_of(reply):
                        try:
                            await self._add(total, caller, body_of(line, note.endpoint))
                        except InvalidBodyError as error:
                            raise InvalidBodyError(f"Line {number} of the input file: {error}") from None
            except aiohttp.ClientResponseError as error:
                if 400 <= error.status < 429:
                    problem = f"{upstream.title} answered {error.status} when asked for the input file, to price it."
                    raise InvalidBodyError(problem) from None
                raise ProviderFaultError("failed when asked for the input file") from None

    async def _add(self, total: BatchQuote, caller: Caller, body: bytes) -> None:
        if caller.key.models:
            for model in further_models(body):
                caller.require_model(model)
        await self._ownership.check_body(caller.key.org_id, body)
        total.add(body)

    async def _send(
        self,
        route: Route,
        exchange: Exchange,
        caller: Caller,
        upstream: Upstream,
        upload: Upload,
        note: BatchRecord,
        verdict: Verdict,
    ) -> web.StreamResponse:
        exchange.outlives_caller = True  # only the reply tells which batch to watch
        own, status, batch_id = verdict_headers(verdict), 0, ""
        try:
            reply = await self._upstreams.send(exchange, caller, upstream, route, upload, stream=False)
            status = reply.status
            body = await read_whole(exchange, reply)
            with suppress(*UNREADABLE):
                batch_id = decode_batch(body).id if status < 300 else ""
        except (Exception, asyncio.CancelledError) as error:
            fault = fault_of(exchange, error)
            cost = "It may have taken the batch, so its hold was charged." if upload.left else "Nothing was charged."
            refused = refusals.UPSTREAM_UNREACHABLE(upstream=upstream.title, problem=fault, cost=cost)
            refused.headers |= own
            if upload.left:
                refused.headers["x-should-retry"] = "false"  # or an SDK would submit it twice
            raise refused from None
        finally:
            if not batch_id:
                own["x-runbreaker-call-cost"] = format_usd(self._settle(caller, note, verdict, status, upload.left))
        if batch_id:
            self._metrics.count_call("served")
            defer = Defer(counter=verdict.counter, org_id=caller.key.org_id, response_id=batch_id, ttl=_DAY_SECONDS)
            owns = names_for(caller.key, [batch_id])
            await self._link.end_and_wait(replace(defer, owns=owns, batch=msgspec.json.encode(note).decode()))
        return await send_whole(exchange, reply, body, own)

    def _settle(self, caller: Caller, note: BatchRecord, verdict: Verdict, status: int, left: bool) -> int:
        """For a batch that cannot be watched: either it was not taken, or its id never came."""
        outcome: Outcome = "provider_error" if status >= 300 else "unreachable"
        bill = Bill(0, model=note.model, code=f"provider_{status}" if status >= 300 else "upstream_unreachable")
        if left and status < 300:
            bill = replace(bill, cost=verdict.hold, estimated=True)
        self._metrics.count_call(outcome, bill)
        key = caller.key
        self._link.end(Settle(counter=verdict.counter, org_id=key.org_id, key_id=key.id, tags=caller.tags, bill=bill))
        return bill.cost
