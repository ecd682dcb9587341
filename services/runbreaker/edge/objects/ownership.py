"""Keeps what one organization stored at a provider from the others, though all share the operator's account there.

A thing is named by the provider's id for it. One that nobody owns was made outside the edge, or before level 2.
Files and batches can be listed, so a Developer's key reaches only those that also have a name under its member's id.
"""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import msgspec
from aiohttp import web
from msgspec import Struct

from runbreaker.edge import refusals
from runbreaker.edge.admission import ask, tell
from runbreaker.edge.refusals import RefusedError, quoted
from runbreaker.log.link import Link
from runbreaker.metering.apis.references import references
from runbreaker.metering.pricing.billing import printable
from runbreaker.metering.wire.body import UNREADABLE
from runbreaker.schemas.answers import Stored
from runbreaker.schemas.commands import MAX_LISTED, LookUp, Own
from runbreaker.schemas.directory import KeyEntry

MOST_REFERENCES: Final = 10_000
_MOST_REMEMBERED: Final = 50_000
_AT_ONCE: Final = 64  # organizations asked
_stored_in_path: Final = re.compile(r"/(?:responses|conversations)/(?!compact$|input_tokens$)([^/]+)").search


class _Made(Struct):
    id: str


def name_of(provider_id: str) -> str:
    return printable(provider_id)


def names_for(key: KeyEntry, ids: Iterable[str]) -> list[str]:
    """What to record of the files or batches that this key made."""
    return list(dict.fromkeys(name for each in ids for name in (name_of(each), _as_reached(key, each))))


def record_soon(link: Link, org_id: str, provider_id: str) -> None:
    """For a stream, which cannot wait. Its settlement says the same again, should this be lost."""
    tell(link, Own(org_id=org_id, names=[name_of(provider_id)], lapses=True))


class Ownership:
    """Each method raises a 503 if the ledger is away."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: set[tuple[str, str]] = set()

    def is_shared(self) -> bool:
        """Whether anything could be another's. An organization that is alone never asks."""
        return len(self._link.directory.orgs) > 1

    async def record(self, org_id: str, ids: Iterable[str], *, forget: bool = False) -> None:
        """These are the organization's, until they are forgotten."""
        for names in _pages(ids):
            await ask(self._link, Own(org_id=org_id, names=names, forget=forget))
            if forget:
                self._known -= {(org_id, name) for name in names}

    async def own(self, org_id: str, ids: Iterable[str]) -> set[str]:
        """Those of these that are the organization's."""
        ids = set(ids)
        found = {name for name in map(name_of, ids) if (org_id, name) in self._known}
        for names in _pages(each for each in ids if name_of(each) not in found):
            stored = await ask(self._link, LookUp(org_id=org_id, names=names))
            assert isinstance(stored, Stored)
            found.update(stored.names)
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known.update((org_id, name) for name in stored.names)
        return {each for each in ids if name_of(each) in found}

    async def reachable(self, key: KeyEntry, ids: Iterable[str]) -> set[str]:
        """Those of these files or batches that this key may see."""
        ids = set(ids)
        own = await self.own(key.org_id, (_as_reached(key, each) for each in ids))
        return {each for each in ids if _as_reached(key, each) in own}

    async def require(self, key: KeyEntry, provider_id: str) -> None:
        """For a kind of thing that the edge has never let anyone reach without owning it."""
        if not await self.reachable(key, [provider_id]):
            raise _not_found(provider_id, "This key's developer" if key.member_id else "This organization")

    async def refuse_others(self, org_id: str, ids: set[str]) -> None:
        """Passes what is the organization's own, or nobody's."""
        if not ids or not self.is_shared() or not (ids := ids - await self.own(org_id, ids)):
            return
        others = [other for other in self._link.directory.orgs if other != org_id]
        for start in range(0, len(others), _AT_ONCE):
            asked = (self.own(other, ids) for other in others[start : start + _AT_ONCE])
            for theirs in await asyncio.gather(*asked):
                if theirs:
                    raise _not_found(min(theirs))

    async def check_path(self, org_id: str, path: str) -> None:
        if match := _stored_in_path(path):
            await self.refuse_others(org_id, {match[1]})

    async def check_body(self, org_id: str, body: bytes) -> None:
        """A request can read a stored thing by naming it as input."""
        if self.is_shared():
            ids = references(body, MOST_REFERENCES + 1)
            if len(ids) > MOST_REFERENCES:
                raise refusals.INVALID_BODY(problem=f"A body may name at most {MOST_REFERENCES:,} stored things.")
            await self.refuse_others(org_id, ids)

    async def note_conversation(self, org_id: str, method: str, path: str, response: web.StreamResponse) -> None:
        """A new conversation is recorded before its maker has the id, and a deleted one is forgotten."""
        if "/conversations" not in path or response.status >= 300:
            return
        within = path.partition("/conversations")[2].removeprefix("/")
        if method == "POST" and not within and isinstance(response, web.Response) and isinstance(response.body, bytes):
            with suppress(*UNREADABLE):
                await self.record(org_id, [msgspec.json.decode(response.body, type=_Made).id])
        elif method == "DELETE" and "/" not in within:
            with suppress(RefusedError):  # it is gone, whatever the ledger knows
                await self.record(org_id, [within], forget=True)


def _as_reached(key: KeyEntry, provider_id: str) -> str:
    return name_of(f"{key.member_id}/{provider_id}" if key.member_id else provider_id)


def _pages(ids: Iterable[str]) -> list[list[str]]:
    names = list(map(name_of, ids))
    return [names[start : start + MAX_LISTED] for start in range(0, len(names), MAX_LISTED)]


def _not_found(provider_id: str, who: str = "This organization") -> RefusedError:
    return refusals.NOT_FOUND(problem=f"{who} has nothing stored under the id {quoted(provider_id)}.")
