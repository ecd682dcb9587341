"""How a command reaches the history: by its DSN, or through the console that has the chDB directory open."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Final

from runbreaker.history.clickhouse.adhoc import Rows, check_size, run_query
from runbreaker.history.clickhouse.clients import DirectoryInUseError
from runbreaker.history.clickhouse.database import Database
from runbreaker.history.clickhouse.engine import LocalEngine
from runbreaker.history.clickhouse.sharing import SharedEngine
from runbreaker.history.migrations import require_migrated
from runbreaker.history.settings import HistorySettings
from runbreaker.schemas.errors import SetupError

_PATIENCE: Final = 30.0  # for a console that is starting or stopping, or for another command


@asynccontextmanager
async def open_history(settings: HistorySettings, *, create: bool = False) -> AsyncIterator[Database]:
    """Without create, a directory that holds no history is an error and is left as it is."""
    directory = settings.directory
    if directory is not None and not create and not os.access(directory / "metadata", os.F_OK):
        raise SetupError(f"There is no history in {directory}, or you may not read it. Check --data or --clickhouse.")
    database = await _reach(settings)
    try:
        yield database
    finally:
        await database.close()


async def _reach(settings: HistorySettings) -> Database:
    directory, deadline = settings.directory, time.monotonic() + _PATIENCE
    while True:
        if directory is not None and directory.exists() and (shared := SharedEngine(directory)).is_up():
            return Database(settings, shared)
        database = Database(settings, LocalEngine(settings, patience=0))
        try:
            await database.value(int, "SELECT 1")
        except SetupError as error:
            await database.close()
            if not isinstance(error, DirectoryInUseError) or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.25)
        else:
            return database


async def query(settings: HistorySettings, sql: str, seconds: int) -> AsyncGenerator[Rows, None]:
    """The rows of a read-only statement, a block at a time."""
    check_size(sql)
    async with open_history(settings) as database:
        if isinstance(database.engine, SharedEngine):
            blocks = database.engine.query(sql, seconds)
        else:
            await require_migrated(database)
            blocks = run_query(settings, sql, seconds)
        async with aclosing(blocks):
            async for rows in blocks:
                yield rows
