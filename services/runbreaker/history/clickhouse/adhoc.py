"""Runs a person's own SQL, read-only, and streams its rows."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final

from clickhouse_connect.driver.client import Client
from msgspec import Struct

from runbreaker.history.clickhouse.clients import HistoryUnavailableError, QueryError, connect, plain_errors
from runbreaker.history.clickhouse.statements import check_read_only
from runbreaker.history.settings import HistorySettings

MAX_STATEMENT: Final = 100_000  # bytes
MAX_MEMORY: Final = 2 * 2**30  # of one query inside chDB, which may be a running console's
_BLOCK_ROWS: Final = 8192
_END_WITH_CLIENT: Final = {"cancel_http_readonly_queries_on_client_close": 1}


class Rows(Struct):
    """Some of a result's rows. Values are JSON's own kinds: decimals and times are exact text."""

    columns: list[str]
    types: list[str]
    rows: list[Any]


def check_size(sql: str) -> None:
    if len(sql.encode()) > MAX_STATEMENT:
        raise QueryError(f"The statement is longer than {MAX_STATEMENT:,} bytes.")


async def run_query(settings: HistorySettings, sql: str, seconds: int) -> AsyncGenerator[Rows, None]:
    """A client and a thread of its own keep the query's settings, and its slowness, away from the console's."""
    name = f"runbreaker-sql-{secrets.token_hex(8)}"
    blocks = _blocks(settings, sql, seconds, name)
    thread = ThreadPoolExecutor(1, "history-sql")
    loop = asyncio.get_running_loop()
    try:
        while (block := await loop.run_in_executor(thread, next, blocks, None)) is not None:
            yield block
    finally:
        closed = loop.run_in_executor(thread, blocks.close)
        while (await asyncio.wait([closed], timeout=0.2))[1]:
            await asyncio.to_thread(_kill, settings, name)
        thread.shutdown()


def _blocks(settings: HistorySettings, sql: str, seconds: int, name: str) -> Generator[Rows, None, None]:
    with plain_errors(settings), connect(settings, timeout=seconds + 10) as client:
        client.database = "runbreaker"
        limits = {"max_execution_time": seconds, "max_block_size": _BLOCK_ROWS, "log_comment": name}
        _restrict(client, limits | ({"max_memory_usage": MAX_MEMORY} if settings.directory else _END_WITH_CLIENT))
        [(formatted, table_functions)] = client.query(
            "SELECT formatQuery({sql:String}), (SELECT groupArray(name) FROM system.table_functions)", {"sql": sql}
        ).result_rows
        check_read_only(formatted, table_functions)
        client.set_client_setting("query_id", name)
        try:
            if formatted.startswith(("SELECT", "WITH", "(")):
                with client.query_row_block_stream(formatted, tz_mode="aware") as stream:
                    for rows in stream:
                        yield _rows(stream.source, rows)
            else:  # chDB streams only a SELECT
                result = client.query(formatted)
                yield _rows(result, result.result_rows)
        except UnicodeDecodeError:
            raise QueryError("A column's name is not UTF-8 text. Name it with AS.") from None


def _restrict(client: Client, limits: dict[str, Any]) -> None:
    """An account that is read-only already may change few settings or none, and has its own limits."""
    for name, value in (limits | {"readonly": 1}).items():
        if not client.server_settings[name].readonly:
            client.set_client_setting(name, value)


def _kill(settings: HistorySettings, name: str) -> None:
    with suppress(HistoryUnavailableError), plain_errors(settings), connect(settings) as client:
        # An account without the grant for it may kill its own query only by a literal id. chDB makes up its own ids.
        column = "Settings['log_comment']" if settings.directory else "query_id"
        client.command(f"KILL QUERY WHERE {column} = '{name}'")


def _rows(result: Any, rows: Any) -> Rows:
    return Rows(list(result.column_names), [kind.name for kind in result.column_types], _plain(rows))


def _plain(value: Any) -> Any:
    match value:
        case str() | None:
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case int():
            return value if -(2**63) <= value < 2**64 else str(value)
        case list() | tuple():
            return [_plain(each) for each in value]
        case dict():
            return {str(key): _plain(each) for key, each in value.items()}
        case Decimal():
            return format(value, "f")
        case datetime():
            return value.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        case bytes():
            return value.decode(errors="replace")
        case _:
            return str(value)
