"""The SQLite file: the commands since the last checkpoint, the ledger's rows as of it, and the events up to it.

Commands and events are msgpack here, by field name. Nothing else reads this file, and Avro costs ten times as much.
Its `user_version` is the highest level that it may hold, so a release that knows only lower ones refuses it.
"""

import fcntl
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Final, get_args

from msgspec import Raw, Struct, msgpack

from runbreaker.ledger.machine import Checkpoint
from runbreaker.log.private import make_private
from runbreaker.schemas.commands import Command, Commands
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.events import Events
from runbreaker.schemas.levels import LEVEL

FILE_NAME: Final = "ledger.sqlite3"

_SCHEMA: Final = f"""
    BEGIN;
    CREATE TABLE commands (offset INTEGER PRIMARY KEY, time INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE TABLE rows (name TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (name, key)) WITHOUT ROWID;
    CREATE TABLE events (position INTEGER PRIMARY KEY, record BLOB NOT NULL);
    PRAGMA user_version = {LEVEL};
    COMMIT;
"""
_LONG_WAL_PAGES: Final = 16_384
_TRIM_BYTES: Final = 4 << 20  # at a time, so that no call waits long
_KINDS: Final = {kind.__name__: kind for kind in get_args(Command)}
_encode: Final = msgpack.Encoder().encode


class _Dated(Struct):
    recorded_at: int


class _Dates(Struct):
    """The part of a record of events that tells its age."""

    receipts: list[_Dated]


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def _sync_folder(folder: Path) -> None:
    """So that a new entry in it outlasts a power cut. Some file systems and parent folders do not allow this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class DirectoryTakenError(SetupError):
    """Another process has the directory's lock."""


class LedgerFile:
    """The one writer. It is also the ledger's Store. What it writes outlasts a power cut only after `sync`."""

    def __init__(self, data: Path) -> None:
        path = data / FILE_NAME
        try:
            data.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._lock = os.open(data / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            if not path.exists():
                path.touch(0o600)  # SQLite gives its other two files the mode of this one
            for suffix in "", "-wal", "-shm":
                make_private(data / f"{FILE_NAME}{suffix}")
        except OSError as error:
            raise SetupError(f"The data directory {data} cannot be used: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._db = sqlite3.connect(path, isolation_level=None)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > LEVEL:
                raise SetupError(f"A later release of runbreaker wrote {path}. Upgrade to open it.")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")  # FULL would sync each commit, on the event loop
            self._db.execute("PRAGMA wal_autocheckpoint = 0")  # it would sync the disk in the middle of a call
            self._db.execute("PRAGMA cache_size = -16384")
            if version == 0:
                self._db.executescript(_SCHEMA)
            self._folder = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            for connection in self._db, self._folder:
                connection.execute("PRAGMA fullfsync = ON")
            self._db.execute("SELECT 1 FROM rows LIMIT 1").fetchall()  # makes SQLite open its write-ahead log
            for folder in data, data.resolve().parent:
                _sync_folder(folder)
            self._wal = os.open(f"{path.resolve()}-wal", os.O_RDONLY)
        except BaseException as error:
            os.close(self._lock)
            if isinstance(error, BlockingIOError):
                raise DirectoryTakenError(
                    f"Another runbreaker is using {data}. Stop it, or choose another --data."
                ) from None
            if isinstance(error, sqlite3.Error | OSError):
                raise SetupError(f"{path} cannot be opened: {error}.") from None
            raise

    def allow_newest_level(self) -> None:
        self._db.execute(f"PRAGMA user_version = {LEVEL}")

    def get(self, table: str, key: bytes) -> bytes | None:
        row = self._db.execute("SELECT value FROM rows WHERE name = ? AND key = ?", (table, key)).fetchone()
        return row[0] if row else None

    def scan(self, table: str) -> Iterable[tuple[bytes, bytes]]:
        return self._db.execute("SELECT key, value FROM rows WHERE name = ?", (table,))

    def append(self, offset: int, time: int, record: Commands) -> None:
        named = [(type(command).__name__, command) for command in record.commands]
        encoded = _encode((record.sender, record.reply_to, named))
        self._db.execute("INSERT OR REPLACE INTO commands VALUES (?, ?, ?)", (offset, time, encoded))

    def sync(self) -> None:
        """Put every commit so far on the disk. Call it from any thread."""
        sync_file(self._wal)

    def commands(self) -> Iterator[tuple[int, int, Commands]]:
        for offset, time, encoded in self._db.execute("SELECT * FROM commands ORDER BY offset").fetchall():
            sender, reply_to, named = msgpack.decode(encoded, type=tuple[str, int, list[tuple[str, Raw]]])
            commands = [msgpack.decode(command, type=_KINDS[name]) for name, command in named]
            yield offset, time, Commands(sender, reply_to, commands)

    def store(self, checkpoint: Checkpoint, events: list[Events]) -> None:
        """All or nothing: the rows, the events that led to them, and the end of the commands that they cover."""
        with self._db as db:
            db.execute("BEGIN")
            db.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", (row for row in checkpoint.rows if row[2]))
            deleted = (row[:2] for row in checkpoint.rows if row[2] is None)
            db.executemany("DELETE FROM rows WHERE name = ? AND key = ?", deleted)
            db.executemany("INSERT INTO events (record) VALUES (?)", ((_encode(each),) for each in events))
            db.execute("DELETE FROM commands WHERE offset < ?", (checkpoint.next,))

    def trim(self, before: int, through: int) -> bool:
        """Delete some of the oldest events, from before a time and up to a position. False if there are none.

        The last record always stays, since positions go on from it. SQLite uses the freed pages again.
        """
        query = "SELECT * FROM events WHERE position <= ? AND position < (SELECT max(position) FROM events) ORDER BY 1"
        last = size = 0
        with closing(self._db.execute(query, (through,))) as rows:
            for position, record in rows:
                if size > _TRIM_BYTES or msgpack.decode(record, type=_Dates).receipts[-1].recorded_at >= before:
                    break
                last, size = position, size + len(record)
        if last:
            self._db.execute("DELETE FROM events WHERE position <= ?", (last,))
        return bool(last)

    def fold_wal(self) -> bool:
        """Sync the write-ahead log into the file, from any thread. True if the log has grown long all the same.

        It starts afresh only when nothing was written meanwhile, so then call this again from the writer's thread.
        """
        pages: int = self._folder.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1]
        return pages > _LONG_WAL_PAGES

    def close(self) -> None:
        os.close(self._wal)
        self._folder.close()
        self._db.close()
        os.close(self._lock)
