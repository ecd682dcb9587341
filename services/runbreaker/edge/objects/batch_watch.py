"""Settles each batch from its results, whether or not anyone fetches them.

Every edge watches every batch in the directory. So one that ends while no edge runs is settled by the first to start,
and the ledger takes only the first settlement.
"""

import asyncio
import logging
import random
from dataclasses import dataclass
from time import monotonic, time
from typing import Final

import aiohttp
import msgspec
from msgspec.structs import replace

from runbreaker.edge.admission import ask
from runbreaker.edge.objects.ownership import Ownership, names_for
from runbreaker.edge.refusals import RefusedError
from runbreaker.edge.telemetry.metrics import Metrics
from runbreaker.edge.upstream.lines import lines_of
from runbreaker.edge.upstream.upstreams import Upstreams
from runbreaker.log.link import Link
from runbreaker.metering.batches import Batch, BatchBill, BatchRecord, decode_batch
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.schemas.commands import Bill, SettleHold
from runbreaker.schemas.directory import BatchEntry

# A batch is asked after at a twentieth of the time for which it has been watched, within these.
_LEAST_SECONDS: Final = 1.0
_MOST_SECONDS: Final = 60.0
_AT_ONCE: Final = 4
# A batch ends within 24 hours. One that its provider still does not know after this long is lost.
LOST_SECONDS: Final = 26 * 3600

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Watched:
    since: float
    due: float
    look: asyncio.Task[bool] | None = None
    failing: bool = False


class BatchWatch:
    def __init__(self, link: Link, upstreams: Upstreams, book: PriceBook, metrics: Metrics) -> None:
        self._link = link
        self._upstreams = upstreams
        self._book = book
        self._metrics = metrics
        self._ownership = Ownership(link)
        self._watched: dict[str, _Watched] = {}  # by call id
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_LEAST_SECONDS)
                orgs = self._link.directory.orgs.values()
                entries = {entry.call_id: entry for org in orgs for entry in org.batches.values()}
                self._watched = {
                    call_id: watched for call_id, watched in self._watched.items() if call_id in entries or watched.look
                }
                for call_id, entry in entries.items():
                    if call_id not in self._watched or self._watched[call_id].due <= monotonic():
                        self.look(entry)
        finally:
            for watched in self._watched.values():
                if watched.look is not None:
                    watched.look.cancel()

    def look(self, entry: BatchEntry) -> asyncio.Task[bool]:
        """Settles the batch if it has ended. The task gives False if the provider or the ledger failed."""
        watched = self._watched.setdefault(entry.call_id, _Watched(monotonic(), 0))
        if watched.look is None:
            watched.look = asyncio.create_task(self._look(entry, watched))
        return watched.look

    async def _look(self, entry: BatchEntry, watched: _Watched) -> bool:
        try:
            async with self._room:
                await self._settle(entry)
            watched.failing = False
        except Exception as error:  # whatever it is, the batch keeps its hold and is tried again
            if not watched.failing:
                logger.warning("The batch of call %s could not be checked (%s)", entry.call_id, _cause(error))
            watched.failing = True
        finally:
            pause = min(max((monotonic() - watched.since) / 20, _LEAST_SECONDS), _MOST_SECONDS)
            watched.due, watched.look = monotonic() + pause * random.uniform(0.5, 1), None
        return not watched.failing

    async def _settle(self, entry: BatchEntry) -> None:
        note = msgspec.json.decode(entry.note, type=BatchRecord)
        try:
            async with self._upstreams.fetch(note.to_batch(entry.id), note.api_version) as reply:
                batch = decode_batch(await reply.read())
            if not batch.ended:
                return
            bill = await self._bill(entry, note, batch)
            key = self._link.directory.orgs[entry.org_id].keys[entry.key_id]
            await self._ownership.record(entry.org_id, names_for(key, [entry.id, *batch.files]))
        except aiohttp.ClientResponseError as error:
            if error.status != 404 or time() - entry.created_at / 1000 < LOST_SECONDS:
                raise
            bill = Bill(note.hold, estimated=True, model=note.model, code="batch_results_lost")
        if entry.id not in self._link.directory.orgs[entry.org_id].batches:
            return  # another edge was quicker
        bill = replace(bill, provider_request_id=entry.id)
        await ask(self._link, SettleHold(org_id=entry.org_id, key_id=entry.key_id, response_id=entry.id, bill=bill))
        self._metrics.count_spend(bill)

    async def _bill(self, entry: BatchEntry, note: BatchRecord, batch: Batch) -> Bill:
        org = self._link.directory.orgs[entry.org_id]
        total = BatchBill(note, self._book, org.prices, org.entry.policy)
        if route := note.to_results(batch):
            async with self._upstreams.fetch(route, note.api_version) as reply:
                async for _, line in lines_of(reply):
                    total.add(line)
        bill = total.bill()
        if total.unread:
            return replace(bill, cost=max(bill.cost, note.hold), estimated=True, code="batch_results_unreadable")
        return bill if batch.status in ("", "completed") else replace(bill, code=f"batch_{batch.status}")


def _cause(error: Exception) -> str:
    """Never a library's own message, which may quote a reply or the operator's addresses."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"its provider answered {error.status}"
    return error.refusal.name if isinstance(error, RefusedError) else type(error).__name__
