"""Lists as the API pages them. A cursor is the last row's sort key, so rows that arrive meanwhile shift nothing."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from pydantic import BaseModel, Field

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


def page_in_memory(
    rows: Iterable[R], query: Data, key: Callable[[R], tuple[int, str]], view: Callable[[R], V]
) -> Page[V]:
    asked = parse(Paging, query)
    after = paging.position_of(asked.cursor, tuple[int, str]) if asked.cursor else None
    rest = sorted((row for row in rows if after is None or key(row) > after), key=key)
    return viewed(paging.page_of(rest, asked.limit, key), view)
