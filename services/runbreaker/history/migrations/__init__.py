"""Numbered migrations. Every statement is safe to repeat, so one that was cut short is simply run again."""

import asyncio
import re
import time
from importlib.resources import files
from typing import Final

from runbreaker.history.clickhouse.database import Database, QueryError
from runbreaker.schemas.errors import SetupError

_SCRIPTS: Final = {int(file.name[:4]): file for file in files(__name__).iterdir() if file.name.endswith(".sql")}
LATEST: Final = max(_SCRIPTS)
LEAST_CLICKHOUSE: Final = (25, 8)  # the oldest that the driver supports
_CATCH_UP_SECONDS: Final = 60
# Such a database passes each statement on to its other replicas, and gives the tables their paths in Keeper.
_REPLICATED: Final = " ENGINE = Replicated('/clickhouse/databases/runbreaker', '{shard}', '{replica}')"
_PLAIN_ENGINE: Final = re.compile(r"ENGINE = (?=\w*MergeTree)")


async def version(database: Database) -> int:
    """The last migration that was applied; 0 if none."""
    if not await database.value(
        int, "SELECT count() FROM system.tables WHERE database = 'runbreaker' AND name = 'migrations'"
    ):
        return 0
    return await database.value(int, "SELECT max(version) FROM runbreaker.migrations")


async def migrate(database: Database, *, replicated: bool = False) -> list[str]:
    """Create or upgrade the tables. Returns the names of the migrations that this applied.

    `replicated` matters only at first: from then on, the database's own engine tells.
    """
    await _require_recent_server(database)
    engine = await _create_database(database, replicated)
    # ClickHouse Cloud may take each statement on another replica, so an ALTER waits for all. A Replicated database is
    # used through one replica, and a dead one catches up when it is back.
    settings = {"alter_sync": 2 if engine == "Shared" else 1, "distributed_ddl_output_mode": "none_only_active"}

    async def run(statement: str) -> None:
        statement = _PLAIN_ENGINE.sub("ENGINE = Replicated", statement) if engine == "Replicated" else statement
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            try:
                return await database.command(statement, settings=settings)
            except QueryError as error:  # the replica has yet to apply the ALTER before
                if "CANNOT_ASSIGN_ALTER" not in str(error) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.25)

    if not (found := await version(database)):
        await run(
            "CREATE TABLE IF NOT EXISTS runbreaker.migrations (version UInt32, name String, applied_at DateTime('UTC') "
            "DEFAULT now()) ENGINE = ReplacingMergeTree ORDER BY version"
        )
    applied = []
    for number in range(found + 1, LATEST + 1):
        script = _SCRIPTS[number]
        for statement in script.read_text(encoding="utf-8").split(";\n")[:-1]:
            await run(statement)
        applied.append(script.name.removesuffix(".sql"))
        await database.insert("migrations", [{"version": number, "name": applied[-1]}])
    return applied


async def require_migrated(database: Database) -> None:
    """Raise SetupError unless the tables are at least as new as this release. Migrations only ever add."""
    found = await version(database)
    if 0 < found < LATEST and database.directory is not None:
        await migrate(database)  # nobody runs `migrate` for `up`, and the earlier release can still use the tables
    elif found < LATEST:
        raise SetupError(f"The tables at {database.address} are missing or out of date. Run `runbreaker migrate`.")


async def _create_database(database: Database, replicated: bool) -> str:
    """Returns its engine."""
    if replicated and database.directory is not None:
        raise SetupError("Replicated tables need ClickHouse servers and Keeper. A chdb:// directory has neither.")
    await database.command(f"CREATE DATABASE IF NOT EXISTS runbreaker{_REPLICATED if replicated else ''}")
    engine = await database.value(str, "SELECT engine FROM system.databases WHERE name = 'runbreaker'")
    if replicated and engine not in ("Replicated", "Shared"):  # the second is ClickHouse Cloud's, which replicates all
        raise SetupError(
            f"The database runbreaker at {database.address} is not replicated, and was left as it is. "
            "Rename it, run this again, and fill the new tables with `runbreaker rebuild`."
        )
    return engine


async def _require_recent_server(database: Database) -> None:
    found = await database.value(str, "SELECT version()")
    if tuple(map(int, found.split(".")[:2])) < LEAST_CLICKHOUSE:
        raise SetupError(
            f"ClickHouse at {database.address} is version {found}, and runbreaker needs "
            f"{'.'.join(map(str, LEAST_CLICKHOUSE))} or later. Nothing was changed there."
        )
