"""Cursor paging. A cursor is the sort key of the last row given, so rows that arrive meanwhile shift nothing."""

import base64
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Final, Generic, TypeVar

import msgspec
from pydantic import BaseModel, Field

from runbreaker.console.errors import invalid
from runbreaker.console.inputs import Data, Input, parse

MAX_PAGE: Final = 1000

Number = Annotated[int, msgspec.Meta(ge=0, le=2**52)]
R = TypeVar("R")
V = TypeVar("V")


class Paging(Input):
    cursor: str = Field(default="", max_length=2048, description="The `next_cursor` of the page before.")
    limit: int = Field(default=100, ge=1, le=MAX_PAGE, description="Most rows in the page.")

    def position(self, kind: Any) -> Any:
        """The cursor's sort key, which must be of this type. None on the first page."""
        if not self.cursor:
            return None
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(self.cursor + "=="), type=kind)
        except (ValueError, msgspec.DecodeError):
            raise invalid("cursor", "must be a `next_cursor` that this route gave") from None

    def page(self, rows: Sequence[R], key: Callable[[R], object], view: Callable[[R], V]) -> "Page[V]":
        """`rows` holds one more than the limit if another page follows."""
        cursor = None
        if len(rows) > self.limit:
            cursor = base64.urlsafe_b64encode(msgspec.json.encode(key(rows[self.limit - 1]))).decode().rstrip("=")
        return Page(data=[view(row) for row in rows[: self.limit]], next_cursor=cursor)


class Page(BaseModel, Generic[V]):
    data: list[V]
    next_cursor: str | None


def page_in_memory(
    rows: Iterable[R], query: Data, key: Callable[[R], tuple[int, str]], view: Callable[[R], V]
) -> Page[V]:
    paging = parse(Paging, query)
    after = paging.position(tuple[Number, str])
    rest = sorted((row for row in rows if after is None or key(row) > after), key=key)
    return paging.page(rest, key, view)
