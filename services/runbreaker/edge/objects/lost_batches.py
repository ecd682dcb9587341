"""Finds a batch that a provider may have taken, though its answer never came."""

from collections.abc import AsyncIterator
from datetime import datetime
from time import time
from typing import Final

import msgspec
from msgspec import Struct

from runbreaker.edge.admission import ask
from runbreaker.edge.objects.notes import Fingerprint, Note, note_of
from runbreaker.edge.objects.ownership import Ownership
from runbreaker.edge.upstream.lines import Lines
from runbreaker.edge.upstream.upstreams import Upstreams
from runbreaker.log.link import Link
from runbreaker.metering.batches import Batch, BatchRecord
from runbreaker.schemas.commands import Identify
from runbreaker.schemas.directory import BatchEntry

MOST_PAGES: Final = 200
PAGE_SIZE: Final = 100  # the most that every list allows
# A provider's list may lag, so only after this long does a batch that it lacks count as never taken.
ABSENT_SECONDS: Final = 600
_SKEW_SECONDS: Final = 3600  # how far the provider's clock may be behind ours


class _Listed(Batch):
    input_file_id: str | None = None
    created_at: int | str | None = None
    request_counts: dict[str, int] | None = None

    def made_before(self, moment: float) -> bool:
        made = self.created_at
        if isinstance(made, str):
            return datetime.fromisoformat(made).timestamp() < moment
        return made is not None and made < moment


class _Page(Struct):
    data: list[_Listed]
    has_more: bool | None = None


class LostBatches:
    def __init__(self, link: Link, upstreams: Upstreams, ownership: Ownership, lines: Lines) -> None:
        self._link = link
        self._upstreams = upstreams
        self._ownership = ownership
        self._lines = lines

    async def search(self, entry: BatchEntry, note: Note) -> bool:
        """Tell the ledger the batch's id, if it is found. True if the provider never took it.

        The account may also have batches that did not come through the edge, and none of those must be handed out. So
        one of Anthropic's is claimed only once it has ended, when its results show its requests.
        """
        alike = {batch.id: batch async for batch in self._since(note) if _resembles(batch, note)}
        unowned = await self._ownership.nobodys(entry.org_id, alike)
        undecided = False
        for batch in (alike[each] for each in reversed(alike) if each in unowned):  # oldest first
            if note.requests is None or (batch.ended and await self._requests_of(note.record, batch) == note.requests):
                if note.requests is None or not self._has_rival(entry, note):
                    await ask(self._link, Identify(org_id=entry.org_id, call_id=entry.call_id, response_id=batch.id))
                return False
            undecided |= not batch.ended
        return not undecided and time() - entry.created_at / 1000 >= ABSENT_SECONDS

    async def _since(self, note: Note) -> AsyncIterator[_Listed]:
        """The provider's batches, newest first, back to the submission."""
        record, query = note.record, {"limit": f"{PAGE_SIZE}"}
        route = record.route(record.path)
        for _ in range(MOST_PAGES):
            async with self._upstreams.fetch(route, record.api_version, query) as reply:
                page = msgspec.json.decode(await reply.read(), type=_Page)
            for batch in page.data:
                if batch.made_before(note.sent_at - _SKEW_SECONDS):
                    return
                yield batch
            if not (page.data and page.has_more):
                return
            query[route.provider.cursor] = page.data[-1].id

    async def _requests_of(self, record: BatchRecord, batch: Batch) -> Fingerprint:
        requests, route = Fingerprint(), record.to_results(batch)

        async def take(number: int, line: bytes) -> None:
            requests.add_result(line)

        assert route is not None
        async with self._upstreams.fetch(route, record.api_version) as reply:
            await self._lines.read(reply, take)
        return requests

    def _has_rival(self, entry: BatchEntry, note: Note) -> bool:
        """Whether another caller lost a batch that looks the same. Then neither gets one: its prompts may differ."""
        for org in self._link.directory.orgs.values():
            for each in (each for each in org.batches.values() if each.id == each.call_id):
                other = note_of(each)
                alike = other.requests == note.requests
                if alike and (each.key_id, each.org_id, other.run_id) != (entry.key_id, entry.org_id, note.run_id):
                    return True
        return False


def _resembles(batch: _Listed, note: Note) -> bool:
    if note.requests is None:
        return batch.input_file_id == note.input_file_id
    return not batch.request_counts or sum(batch.request_counts.values()) == note.requests.count
