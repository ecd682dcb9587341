"""Rows that are kept for a fixed time. A stored queue finds the ones to forget, so nothing is ever scanned."""

from collections.abc import Callable
from typing import Final, Generic, TypeVar

from runbreaker.ledger.state.rows import ExpiringRow, Head, Sweep
from runbreaker.ledger.state.store import Store, Table

M = TypeVar("M", bound=ExpiringRow)

DAY: Final = 86_400_000
_SWEEP: Final = 256  # for each record; more than one record usually adds


class ExpiringTable(Generic[M]):
    """`since` is the level that has the table. A row for which `lasting` holds stays until it is put again."""

    def __init__(
        self,
        store: Store,
        head: Head,
        name: str,
        kind: type[M],
        keep: int,
        *,
        since: int = 1,
        lasting: Callable[[M], bool] = lambda row: False,
        on_forgotten: Callable[[str], None] = lambda key: None,
    ) -> None:
        self._head = head
        self._name = name
        self._keep = keep
        self._lasting = lasting
        self._on_forgotten = on_forgotten
        self._sweep = head.sweeps.setdefault(name, Sweep()) if since == 1 else head.sweeps.get(name, Sweep())
        self._rows = Table(store, "memos", f"{name}/", kind)
        self._queue = Table(store, "memos", f"{name}#", tuple[int, str])
        self.tables = (self._rows, self._queue)

    def get(self, key: str) -> M | None:
        return self._if_kept(self._rows.get(key))

    def peek(self, key: str) -> M | None:
        return self._if_kept(self._rows.peek(key))

    def put(self, key: str, row: M) -> None:
        """Keep the row from now on; its own `until` is overwritten."""
        sweep = self._head.sweeps[self._name] = self._sweep
        row.until = self._head.now + self._keep
        self._rows.put(key, row)
        self._queue.put(str(sweep.end), (row.until, key))
        if sweep.first == sweep.end:
            sweep.due = row.until
        sweep.end += 1

    def delete(self, key: str) -> None:
        self._rows.put(key, None)

    def next_due(self) -> int | None:
        return self._sweep.due if self._sweep.first < self._sweep.end else None

    def sweep(self) -> None:
        sweep, now = self._sweep, self._head.now
        if sweep.first == sweep.end or sweep.due > now:
            return
        for place in range(sweep.first, min(sweep.end, sweep.first + _SWEEP)):
            sweep.due, key = self._queue[str(place)]
            if sweep.due > now:
                return
            row = self._rows.peek(key)
            if row is not None and row.until <= now and not self._lasting(row):
                self.delete(key)
                self._on_forgotten(key)
            self._queue.put(str(place), None)
            sweep.first += 1

    def _if_kept(self, row: M | None) -> M | None:
        return row if row is not None and (row.until > self._head.now or self._lasting(row)) else None
