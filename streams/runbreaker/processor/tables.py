"""One partition of the ledger's tables on local disk: a cache of the changelogs, which holds only committed rows."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, cast

import msgspec
from faust.tables import Collection
from rocksdict import Rdict, WriteBatch

from runbreaker.log.kafka.layout import Layout
from runbreaker.processor.faust_internals import OFFSET_KEY, close_database, delete_database, open_database

Row = tuple[bytes, bytes | None]

_STAMP_KEY: Final = b"__runbreaker\x00stamp__"

logger = logging.getLogger(__name__)


class _Stamp(msgspec.Struct):
    """The installation that a table belongs to, and when the table was last up to date with its changelog."""

    installation: str
    current_at: float


class LocalTables:
    """The ledger's Store. Each table keeps its own changelog offset, so a crash between two of them tears nothing."""

    def __init__(self, tables: Mapping[str, Collection], partition: int, layout: Layout) -> None:
        self._tables = tables
        self._partition = partition
        self._installation = layout.id
        # The margin is for clocks that disagree, and for the time that a restore takes.
        self._fresh_seconds = layout.tombstone_seconds / 2
        self._databases: dict[str, Rdict] = {}

    def get(self, table: str, key: bytes) -> bytes | None:
        return cast(bytes | None, self._databases[table].get(key))

    def scan(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        for row in self._databases[table].items():
            if row[0] != OFFSET_KEY and row[0] != _STAMP_KEY:
                yield cast(tuple[bytes, bytes], row)

    def open(self, table: str, first: int, end: int) -> int:
        """The offset to restore from, given the changelog's. Wipes what cannot be caught up from there."""
        try:
            self._databases[table] = open_database(self._tables[table], self._partition)
            problem = self._problem(table, first, end)
        except Exception as error:  # rocksdict raises nothing more particular
            problem = f"cannot be read ({error})"
        if problem is not None:
            logger.warning("Partition %d: the local table %s %s. Restoring it anew.", self._partition, table, problem)
            delete_database(self._tables[table], self._partition)
            self._databases[table] = open_database(self._tables[table], self._partition)
        if self.get(table, _STAMP_KEY) is None:
            self.mark_current(table)
        return max(first, self._next_offset(table))

    def write(self, table: str, rows: Iterable[Row], next_offset: int | None = None) -> None:
        """With `next_offset`, the table now holds its changelog up to there."""
        batch = WriteBatch(raw_mode=True)
        for key, value in rows:
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        if next_offset is not None:
            batch.put(OFFSET_KEY, b"%d" % (next_offset - 1))
        self._databases[table].write(batch)

    def mark_current(self, table: str) -> None:
        self._databases[table].put(_STAMP_KEY, msgspec.json.encode(_Stamp(self._installation, time.time())))

    def close(self) -> None:
        for table in self._databases:
            close_database(self._tables[table], self._partition)
        self._databases.clear()

    def _next_offset(self, table: str) -> int:
        return int(self.get(table, OFFSET_KEY) or b"-1") + 1

    def _problem(self, table: str, first: int, end: int) -> str | None:
        stored = self.get(table, _STAMP_KEY)
        if stored is None:
            return None if next(iter(self._databases[table].keys()), None) is None else "is of unknown origin"
        stamp = msgspec.json.decode(stored, type=_Stamp)
        if stamp.installation != self._installation:
            return "belongs to another installation"
        if abs(time.time() - stamp.current_at) > self._fresh_seconds:
            return "is so old that it may have missed deletions"
        if not first <= self._next_offset(table) <= end:
            return "does not fit its changelog"
        return None
