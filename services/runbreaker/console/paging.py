"""Lists as the API pages them. A cursor is the last row's sort key, so rows that arrive meanwhile shift nothing."""

import asyncio
import heapq
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from pydantic import BaseModel, Field

from runbreaker.console.context import Session
from runbreaker.console.inputs import Data, Input, parse
from runbreaker.history.queries import paging

R = TypeVar("R")
V = TypeVar("V")


class Paging(Input):
    cursor: str = Field(default="", max_length=4096, description="The `next_cursor` of the page before.")
    limit: int = Field(default=100, ge=1, le=paging.MAX_PAGE, description="Most rows in the page.")


class Page(BaseModel, Generic[V]):
    data: list[V]
    next_cursor: str | None


def viewed(page: paging.Page[R], view: Callable[[R], V]) -> Page[V]:
    return Page(data=[view(row) for row in page.data], next_cursor=page.next_cursor)


async def page_in_memory(
    session: Session,
    name: Hashable,
    rows: Iterable[R],
    query: Data,
    key: Callable[[R], tuple[int, str]],
    view: Callable[[R], V],
) -> Page[V]:
    """A page of the directory's rows. `name` tells this list from the member's others."""
    asked = parse(Paging, query)
    after = paging.position_of(asked.cursor, tuple[int, str]) if asked.cursor else None

    async def read(most: int) -> list[R]:
        rest = (row for row in list(rows) if after is None or key(row) > after)  # a copy, for the thread
        return await asyncio.to_thread(heapq.nsmallest, most, rest, key)

    version = name, session.org_id, session.member.id, session.org.entry.seq
    return viewed(await session.context.read_ahead.page(version, asked.cursor, asked.limit, read, key), view)
