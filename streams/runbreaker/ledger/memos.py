"""Rows that are kept for a fixed time. A stored queue finds the ones to forget, so nothing is ever scanned."""

from typing import Final, Generic, TypeVar

from runbreaker.ledger.rows import Head, Memo, Shelf
from runbreaker.ledger.store import Store, Table

M = TypeVar("M", bound=Memo)

DAY: Final = 86_400_000
_SWEEP: Final = 256  # for each record; more than one record usually adds


class Memos(Generic[M]):
    def __init__(self, store: Store, head: Head, name: str, kind: type[M], keep: int) -> None:
        self._head = head
        self._keep = keep
        self._shelf = head.shelves.setdefault(name, Shelf())
        self._rows = Table(store, "memos", f"{name}/", kind)
        self._queue = Table(store, "memos", f"{name}#", tuple[int, str])
        self.tables = (self._rows, self._queue)

    def get(self, key: str) -> M | None:
        memo = self._rows.get(key)
        return memo if memo is not None and memo.until > self._head.now else None

    def put(self, key: str, memo: M) -> None:
        """Keep the memo from now on; its own `until` is overwritten."""
        shelf = self._shelf
        memo.until = self._head.now + self._keep
        self._rows.put(key, memo)
        self._queue.put(str(shelf.end), (memo.until, key))
        if shelf.first == shelf.end:
            shelf.due = memo.until
        shelf.end += 1

    def delete(self, key: str) -> None:
        self._rows.put(key, None)

    def sweep(self) -> None:
        shelf, now = self._shelf, self._head.now
        if shelf.first == shelf.end or shelf.due > now:
            return
        for place in range(shelf.first, min(shelf.end, shelf.first + _SWEEP)):
            shelf.due, key = self._queue[str(place)]
            if shelf.due > now:
                return
            memo = self._rows.peek(key)
            if memo is not None and memo.until <= now:
                self.delete(key)
            self._queue.put(str(place), None)
            shelf.first += 1
