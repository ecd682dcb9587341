"""Pages of rows, and the cursors that lead from one to the next."""

import base64
from collections.abc import Callable
from typing import Annotated, Final, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")
P = TypeVar("P")

MAX_PAGE: Final = 1000
MAX_SEQ: Final = 2**63 - 1
Position = Annotated[int, Meta(ge=0, le=MAX_SEQ)]


class BadCursorError(ValueError):
    """The cursor did not come from this list."""


class Page(Struct, Generic[T]):
    """next_cursor is None on the last page."""

    data: list[T]
    next_cursor: str | None


def page_of(rows: list[T], limit: int, position: Callable[[T], object]) -> Page[T]:
    """A page from a query that asked for `limit + 1` rows."""
    if len(rows) <= limit:
        return Page(rows, None)
    return Page(rows[:limit], cursor_at(position(rows[limit - 1])))


def cursor_at(position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def position_of(cursor: str, kind: type[P]) -> P:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=kind)
    except (ValueError, msgspec.DecodeError):
        raise BadCursorError("cursor must be the next_cursor of an earlier page of this list") from None


def seq_of(cursor: str | None, default: int) -> int:
    return position_of(cursor, tuple[Position])[0] if cursor else default
