"""`migrate --clickhouse-replicated`. chDB cannot replicate, so its parser reads what a server would be sent."""

import re
from unittest.mock import AsyncMock

import pytest

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.migrations import migrate
from runbreaker.history.settings import HistorySettings
from runbreaker.schemas.errors import SetupError


def empty_server(database_engine):
    async def read(sql, *_):
        return (
            b'["26.11.1"]' if "version()" in sql else f'["{database_engine}"]'.encode() if "engine" in sql else b"[0]"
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
