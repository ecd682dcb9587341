"""`migrate --clickhouse-replicated`. chDB cannot replicate, so its parser reads what a server would be sent."""

import re
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from runbreaker.history.clickhouse.database import Database, QueryError
from runbreaker.history.migrations import LATEST, migrate
from runbreaker.history.settings import HistorySettings
from runbreaker.schemas.errors import SetupError


def empty_server(database_engine, migration=0):
    async def read(sql, *_):
        return (
            b'["26.11.1"]'
            if "version()" in sql
            else f'["{database_engine}"]'.encode()
            if "engine" in sql
            else b"[%d]" % migration
        )

    return Database(HistorySettings(clickhouse="http://127.0.0.1:1"), AsyncMock(read=read))


@pytest.mark.parametrize("asked", [True, False])
async def test_every_table_of_a_replicated_database_is_replicated(database, asked):
    server = empty_server("Replicated")
    await migrate(server, replicated=asked)
    sent = [call.args[0] for call in server.engine.command.call_args_list]
    parsed = [await database.value(str, "SELECT formatQuerySingleLine({sql:String})", {"sql": sql}) for sql in sent]
    assert ("ENGINE = Replicated(" in parsed[0]) == asked
    engines = {re.search(r"ENGINE = (\w+)", sql)[1] for sql in parsed if sql.startswith("CREATE TABLE")}
    known = await database.tuples(tuple[str], "SELECT name FROM system.table_engines WHERE supports_replication")
    assert "ReplicatedReplacingMergeTree" in engines
    assert engines <= {name for (name,) in known}


async def test_plain_tables_are_not_passed_off_as_replicated():
    with pytest.raises(SetupError, match="is not replicated, and was left as it is"):
        await migrate(empty_server("Atomic"), replicated=True)


@pytest.mark.parametrize(("engine", "alter_sync"), [("Shared", 2), ("Replicated", 1)])
async def test_a_migration_waits_for_live_replicas_only_and_repeats_an_early_alter(database, engine, alter_sync):
    server, refused = empty_server(engine), []

    async def command(sql, *_):
        if "MATERIALIZE INDEX" in sql and not refused:
            refused.append(sql)
            raise QueryError("Code: 517. This replica is behind. (CANNOT_ASSIGN_ALTER)")

    server.engine.command.side_effect = command
    assert len(await migrate(server)) == LATEST
    sent = [call.args for call in server.engine.command.call_args_list[1:]]
    assert [sql for sql, _, _ in sent].count(refused[0]) == 2
    wanted = {"alter_sync": alter_sync, "distributed_ddl_output_mode": "none_only_active"}
    assert all(settings == wanted for _, _, settings in sent)
    await database.command("SELECT 1", settings=wanted)  # the engine knows these settings


async def test_a_database_that_is_up_to_date_is_sent_nothing_for_its_replicas():
    server = empty_server("Replicated", LATEST)
    assert await migrate(server) == []
    assert [call.args[0] for call in server.engine.command.call_args_list] == [
        "CREATE DATABASE IF NOT EXISTS runbreaker"
    ]


def test_the_documented_grant_lets_migrate_replace_a_view():
    """Before September 2026, CREATE OR REPLACE VIEW needed SELECT and DROP TABLE on a temporary name."""
    text = (Path(__file__).parents[2] / "docs/history.md").read_text()
    granted = re.search(r"`migrate`.*`GRANT (.*) ON runbreaker\.\*`", text)[1].split(", ")
    assert {"SELECT", "DROP TABLE", "DROP VIEW", "CREATE VIEW"} <= set(granted)
