"""Rows that are kept for a fixed time. A stored queue finds the ones to forget, so nothing is ever scanned."""

from typing import Final, Generic, TypeVar

from runbreaker.ledger.rows import ExpiringRow, Head, Sweep
from runbreaker.ledger.store import Store, Table

M = TypeVar("M", bound=ExpiringRow)

DAY: Final = 86_400_000
_SWEEP: Final = 256  # for each record; more than one record usually adds


class ExpiringTable(Generic[M]):
    def __init__(self, store: Store, head: Head, name: str, kind: type[M], keep: int) -> None:
        self._head = head
        self._keep = keep
        self._sweep = head.sweeps.setdefault(name, Sweep())
        self._rows = Table(store, "memos", f"{name}/", kind)
        self._queue = Table(store, "memos", f"{name}#", tuple[int, str])
        self.tables = (self._rows, self._queue)

    def get(self, key: str) -> M | None:
        row = self._rows.get(key)
        return row if row is not None and row.until > self._head.now else None

    def put(self, key: str, row: M) -> None:
        """Keep the row from now on; its own `until` is overwritten."""
        sweep = self._sweep
        row.until = self._head.now + self._keep
        self._rows.put(key, row)
        self._queue.put(str(sweep.end), (row.until, key))
        if sweep.first == sweep.end:
            sweep.due = row.until
        sweep.end += 1

    def delete(self, key: str) -> None:
        self._rows.put(key, None)

    def sweep(self) -> None:
        sweep, now = self._sweep, self._head.now
        if sweep.first == sweep.end or sweep.due > now:
            return
        for place in range(sweep.first, min(sweep.end, sweep.first + _SWEEP)):
            sweep.due, key = self._queue[str(place)]
            if sweep.due > now:
                return
            row = self._rows.peek(key)
            if row is not None and row.until <= now:
                self.delete(key)
            self._queue.put(str(place), None)
            sweep.first += 1
