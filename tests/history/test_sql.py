"""A person's own SQL: read-only, in this process and through a console's socket."""

import asyncio
import stat
from contextlib import aclosing

import pytest

from runbreaker.history import access
from runbreaker.history.clickhouse import sharing
from runbreaker.history.clickhouse.database import QueryError
from runbreaker.history.clickhouse.sharing import ENGINE_SOCKET, SQL_SOCKET, SharedEngine, Sharing
from runbreaker.history.settings import HistorySettings
from runbreaker.schemas.errors import SetupError


@pytest.fixture
async def shared(database):
    if database.directory is None:
        pytest.skip("a ClickHouse server needs no socket")
    sockets = Sharing(database)
    await sockets.start()
    yield
    await sockets.stop()


@pytest.fixture(params=["alone", "shared"])
def select(request, database):
    if request.param == "shared":
        request.getfixturevalue("shared")

    async def select(sql, seconds=60):
        return [list(row) async for block in access.query(database.settings, sql, seconds) for row in block.rows]

    return select


async def running_queries(database):
    return await database.value(int, "SELECT count() FROM system.processes WHERE query LIKE 'SELECT sum(number)%'")


async def test_reads(select):
    assert await select("select 1 -- one\n;\n") == [[1]]
    assert await select("WITH 2 AS two SELECT two, 'INTO OUTFILE file(', format('{}%', 5)") == [
        [2, "INTO OUTFILE file(", "5%"]
    ]
    assert await select("SELECT toDecimal128(0, 9), toDateTime64(1.5, 3, 'Asia/Tokyo'), map('a', [NULL])") == [
        ["0.000000000", "1970-01-01T00:00:01.500Z", {"a": [None]}]
    ]
    assert len(await select("SELECT * FROM numbers(20000)")) == 20_000
    assert await select("SELECT * FROM runbreaker.receipts LIMIT 0") == []
    assert ["receipts"] in await select("SHOW TABLES")
    assert await select("EXPLAIN SELECT * FROM runs")


async def test_nothing_is_written_and_no_file_is_read(select, database, story, tmp_path):
    story.add("charged", cost=1)
    await story.store(database)
    secret, out = tmp_path / "secret.csv", tmp_path / "out.csv"
    secret.write_text("hidden,words\n1,2\n")
    for sql in [
        "DROP TABLE receipt_log",
        "TRUNCATE receipt_log",
        "DELETE FROM receipt_log WHERE 1",
        "ALTER TABLE receipt_log UPDATE cost = 0 WHERE 1",
        "INSERT INTO receipt_log SELECT * FROM receipt_log",
        f"WITH 9 AS n INSERT INTO receipt_log (org_id, seq) SELECT '{story.org_id}', n",
        "SYSTEM STOP MERGES",
        "SET readonly = 0",
        "SELECT 1; DROP TABLE receipt_log",
        "SELECT 1 PARALLEL WITH DROP TABLE receipt_log",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT 1 FORMAT CSV",
        f"SELECT 1 INTO OUTFILE '{out}'",
        f"select 1 into/**/outfile '{out}' truncate",
        f"SHOW TABLES INTO OUTFILE '{out}'",
        f"EXPLAIN SELECT 1 INTO OUTFILE '{out}'",
        f"INSERT INTO FUNCTION file('{out}') SELECT 1",
        f"SELECT * FROM file('{secret}')",
        f"SELECT * FROM url('file://{secret}')",
        f"SELECT * FROM '{secret}'",
        f"SELECT * FROM default.`{secret}`",
        f"EXPLAIN SELECT * FROM default.`{secret}`",
        f"SELECT file('{secret}')",
        f"SELECT `\\x66ile`('{secret}')",
        f"SELECT * APPLY file FROM (SELECT '{secret}')",
        f"SELECT * FROM eval('SELECT file(''{secret}'')')",
        f"SELECT * FROM values('a String', file('{secret}'))",
        f"SELECT * FROM format(Values, 'a String', '(file(''{secret}''))')",
        f"DESCRIBE file('{secret}')",
        f"DESCRIBE '{secret}'",
        "",
    ]:
        with pytest.raises(QueryError):
            pytest.fail(f"{sql} gave {await select(sql)}")
    assert await select(f"SHOW COLUMNS FROM default.`{secret}`") == []
    assert not out.exists()
    assert await select(f"SELECT count(), sum(cost) FROM receipt_log WHERE org_id = '{story.org_id}'") == [[1, 1]]


async def test_errors_name_their_cause(select):
    with pytest.raises(QueryError, match="nonsense"):
        await select("SELECT nonsense FROM receipts")
    with pytest.raises(QueryError, match="longer than 100,000 bytes"):
        await select("SELECT " + "1" * 100_000)
    with pytest.raises(QueryError, match="TIMEOUT_EXCEEDED"):
        await select("SELECT sum(number) FROM system.numbers", seconds=1)


async def test_a_query_ends_when_its_caller_leaves(select, database):
    asking = asyncio.create_task(select("SELECT sum(number) FROM system.numbers", seconds=200))
    async with asyncio.timeout(100):
        while not await running_queries(database):
            await asyncio.sleep(0.05)
        asking.cancel()
        await asyncio.wait([asking])
        while await running_queries(database):
            await asyncio.sleep(0.05)


async def test_an_endless_result_is_streamed(database, shared):
    async with aclosing(access.query(database.settings, "SELECT number FROM system.numbers", 200)) as blocks:
        assert (await anext(blocks)).rows[:2] == [[0], [1]]


async def test_a_console_runs_only_so_many_at_once(database, shared, monkeypatch):
    monkeypatch.setattr(sharing, "MAX_QUERIES", 1)
    async with aclosing(access.query(database.settings, "SELECT number FROM system.numbers", 200)) as blocks:
        await anext(blocks)
        with pytest.raises(QueryError, match="already running 1 such"):
            await anext(access.query(database.settings, "SELECT 1", 60))


async def test_the_readers_socket_takes_nothing_but_checked_queries(database, shared):
    directory = database.directory
    assert stat.S_IMODE((directory / ENGINE_SOCKET).stat().st_mode) == 0o600
    assert [stat.S_IMODE(each.stat().st_mode) for each in (directory / SQL_SOCKET, directory)] == [0o600, 0o700]

    (directory / ENGINE_SOCKET).unlink()
    (directory / ENGINE_SOCKET).symlink_to(SQL_SOCKET)
    with pytest.raises(SetupError, match="did not answer"):
        await SharedEngine(directory).command("DROP TABLE runbreaker.receipt_log", {}, {})
    assert await database.value(int, "EXISTS runbreaker.receipt_log") == 1


async def test_a_directory_with_no_history_is_left_alone(tmp_path):
    with pytest.raises(SetupError, match="There is no history"):
        await anext(access.query(HistorySettings.embedded(tmp_path), "SELECT 1", 60))
    assert list(tmp_path.iterdir()) == []
