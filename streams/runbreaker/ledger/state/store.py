"""Rows between the ledger and whatever stores its checkpoints. The store is only read; checkpoints carry the writes."""

from collections.abc import Callable, Iterable, Iterator
from types import UnionType
from typing import Final, Generic, Protocol, TypeVar

from msgspec import msgpack

from runbreaker.schemas.levels import LEVEL, as_at

R = TypeVar("R")
StoredRow = tuple[str, bytes, bytes | None]  # table, key, and the value or None to delete it

TABLES: Final = ("runs", "live", "accounts", "memos")

_encode: Final = msgpack.Encoder(order="deterministic").encode


def _encoder(level: int) -> Callable[[object], bytes]:
    return _encode if level == LEVEL else lambda row: _encode(as_at(row, level))


class Store(Protocol):
    """The rows as of the last finished checkpoint."""

    def get(self, table: str, key: bytes) -> bytes | None: ...

    def scan(self, table: str) -> Iterable[tuple[bytes, bytes]]:
        """Every row, in any order."""


class Table(Generic[R]):
    """Rows read on demand. Only those used since the last checkpoint are in memory, so closed runs cost none."""

    def __init__(self, store: Store, name: str, prefix: str, kind: type[R] | UnionType) -> None:
        self._store = store
        self._name = name
        self._prefix = prefix.encode()
        self._decode: Callable[[bytes], R] = msgpack.Decoder(kind).decode
        self._used: dict[str, R | None] = {}
        self._taken: dict[str, R | None] = {}

    def get(self, key: str) -> R | None:
        """The row, which may be changed in place until the record has been applied."""
        if key in self._used:
            return self._used[key]
        row = self.peek(key)
        if row is not None:
            self._used[key] = row
        return row

    def __getitem__(self, key: str) -> R:
        row = self._used.get(key) or self.get(key)
        if row is None:
            raise LookupError(f"the {self._name} table has lost its row {key!r}")
        return row

    def peek(self, key: str) -> R | None:
        """The row, for reading only."""
        if key in self._used:
            return self._used[key]
        if key in self._taken:
            return self._taken[key]
        value = self._store.get(self._name, self._prefix + key.encode())
        return None if value is None else self._decode(value)

    def put(self, key: str, row: R | None) -> None:
        self._used[key] = row

    def items(self) -> Iterator[tuple[str, R]]:
        skip = len(self._prefix)
        stored = {key[skip:].decode() for key, _ in self._store.scan(self._name) if key.startswith(self._prefix)}
        for key in sorted(stored.union(self._taken, self._used)):
            if (row := self.peek(key)) is not None:
                yield key, row

    def take_changes(self, level: int) -> list[StoredRow]:
        """Rows are encoded here and now, so that later changes cannot run ahead of the checkpoint's offset."""
        if not self._used:
            return []
        used, self._used = self._used, {}
        self._taken |= used
        name, prefix, encode = self._name, self._prefix, _encoder(level)
        return [(name, prefix + key.encode(), None if row is None else encode(row)) for key, row in used.items()]

    def forget_taken(self) -> None:
        self._taken = {}


class LiveTable(Generic[R]):
    """Rows that time can act on. All are in memory, and are read when a worker takes the partition over."""

    def __init__(self, prefix: str, kind: type[R]) -> None:
        self.rows: dict[str, R] = {}
        self.prefix = prefix.encode()
        self._decode = msgpack.Decoder(kind).decode
        self._changed: dict[str, bool] = {}  # whether the store has the row; most calls end before it does

    def load(self, key: bytes, value: bytes) -> None:
        self.rows[key[1:].decode()] = self._decode(value)

    def put(self, key: str, row: R) -> None:
        """Add a row, or note that it was changed in place."""
        self._changed.setdefault(key, key in self.rows)
        self.rows[key] = row

    def delete(self, key: str) -> None:
        del self.rows[key]
        if not self._changed.setdefault(key, True):
            del self._changed[key]

    def take_changes(self, level: int) -> list[StoredRow]:
        changed, self._changed = self._changed, {}
        rows, prefix, encode = self.rows, self.prefix, _encoder(level)
        return [("live", prefix + key.encode(), encode(rows[key]) if key in rows else None) for key in changed]
