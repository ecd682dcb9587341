"""http(s) DSNs: the settings, TLS, the account, and an outage."""

import asyncio
import socket
import ssl
from unittest.mock import AsyncMock

import pytest
import trustme
from prometheus_client import CollectorRegistry
from pydantic import ValidationError

from runbreaker.history import access
from runbreaker.history.clickhouse.clients import connect
from runbreaker.history.clickhouse.database import Database, HistoryUnavailableError, QueryError
from runbreaker.history.migrations import migrate
from runbreaker.history.queries.receipts import events_after
from runbreaker.history.queries.runs import RunFilter, list_runs
from runbreaker.history.queries.scope import Scope
from runbreaker.history.settings import HistorySettings
from runbreaker.history.writing.sink import Sink
from runbreaker.schemas.errors import SetupError
from tests.history.story import ListFeed, get_run, until
from tests.support.standins.clickhouse_http import http_front

ACCOUNT = ("console", "p@ss:/word")


@pytest.fixture
def directory(database):
    if database.directory is None:
        pytest.skip("the front needs chDB behind it")
    return database.directory


@pytest.fixture
def pki(tmp_path):
    """A server's context that demands a client certificate, and the settings that satisfy it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("console")
    files = {"ca": authority.cert_pem, "cert": client.cert_chain_pems[0], "key": client.private_key_pem}
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    return context, {f"clickhouse_{name}_file": tmp_path / name for name in files}


@pytest.mark.parametrize(
    "dsn", ["", "localhost:8123", "tcp://u:hunter2@h", "http://u:hunter2@h:port", "http://", "chdb://dir", "chdb:dir"]
)
def test_a_malformed_dsn_is_refused_without_being_shown(dsn):
    with pytest.raises(ValidationError, match="must be http") as caught:
        HistorySettings(clickhouse=dsn)
    assert "hunter2" not in str(caught.value)


def test_any_data_directory_survives_the_dsn(tmp_path):
    data = tmp_path / "a b#c%41é"
    assert HistorySettings.embedded(data).directory == data / "history"


def test_a_path_that_chdb_would_cut_short_is_refused(tmp_path):
    with pytest.raises(SetupError, match="question mark"):
        connect(HistorySettings.embedded(tmp_path / "what?"))
    assert list(tmp_path.iterdir()) == []


async def test_tls_on_any_port_with_a_private_authority_and_a_client_certificate(directory, pki, story):
    context, files = pki
    story.open("a'b\\")
    story.close("a'b\\", "tripped")
    async with http_front(directory, ACCOUNT, tls=context) as port:
        given = {"clickhouse": f"https://console@127.0.0.1:{port}", "clickhouse_password": ACCOUNT[1]}
        settings = HistorySettings(**given, **files)
        async with access.open_history(settings) as database:
            await story.store(database)
            assert await get_run(database, story.org_id, "a'b\\") == story.runs["a'b\\"]
            assert (await events_after(database, story.org_id, 0)).receipts == story.receipts[1:]

        count = f"SELECT count() FROM receipts WHERE org_id = '{story.org_id}'"
        assert [block.rows async for block in access.query(settings, count, 60)] == [[[2]]]
        readonly = "SELECT getSetting('readonly')"
        assert [block.rows async for block in access.query(settings, readonly, 60)] == [[[1]]]

        with pytest.raises(HistoryUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            await anext(access.query(HistorySettings(**given), count, 60))


async def test_a_wrong_password_is_named_and_not_shown(directory):
    async with http_front(directory, ACCOUNT) as port:
        with pytest.raises(QueryError, match="Authentication failed") as caught:
            async with access.open_history(HistorySettings(clickhouse=f"http://console:hunter2@127.0.0.1:{port}")):
                pass
    assert "hunter2" not in str(caught.value)


async def test_the_sink_waits_for_a_server_that_is_away(directory, story, caplog):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        story.open("r")
        database = Database(HistorySettings(clickhouse=f"http://console:p%40ss%3A%2Fword@127.0.0.1:{port}"))
        sink = Sink(database, feed := ListFeed(story.records), registry=(registry := CollectorRegistry()))
        await sink.start()
        await until(lambda: registry.get_sample_value("runbreaker_history_up") == 0)
    try:
        async with http_front(directory, ACCOUNT, port=port):
            await feed.drained()
            assert await get_run(database, story.org_id, "r") == story.runs["r"]
    finally:
        await sink.stop()
        await database.close()
    assert f"http://127.0.0.1:{port} is out of reach" in caplog.text
    assert "word" not in caplog.text


async def test_a_query_that_its_caller_leaves_is_killed_by_its_id(directory):
    """All that ClickHouse allows to an account that may only SELECT."""
    seen = []

    async def sent(words):
        while not (found := [(sql, options) for sql, options in seen if words in sql]):
            await asyncio.sleep(0.02)
        return found[0]

    async with http_front(directory, ACCOUNT, seen=seen) as port, asyncio.timeout(100):
        settings = HistorySettings(clickhouse=f"http://console@127.0.0.1:{port}", clickhouse_password=ACCOUNT[1])
        asking = asyncio.create_task(anext(access.query(settings, "SELECT sleep(3)", 60)))
        _, options = await sent("sleep(3)")
        asking.cancel()
        await asyncio.wait([asking])
        assert (await sent("KILL"))[0] == f"KILL QUERY WHERE query_id = '{options['query_id']}'"
        assert options["cancel_http_readonly_queries_on_client_close"] == "1"


async def test_migrate_names_the_least_version_of_clickhouse(database, monkeypatch):
    monkeypatch.setattr(database.engine, "read", AsyncMock(return_value=b'["23.12.6.19"]'))
    with pytest.raises(SetupError, match=r"is version 23\.12\.6\.19, and runbreaker needs 25\.8 or later"):
        await migrate(database)


async def test_no_parameter_passes_a_servers_limit_however_long_its_list(directory, story):
    story.open("r", key_id="key_19999")
    keys = [f"key_{number}" for number in range(20_000)]
    where, seen = RunFilter(scope=Scope(key_ids=keys)), []
    async with http_front(directory, ACCOUNT, seen=seen) as port:
        database = Database(HistorySettings(clickhouse=f"http://console:p%40ss%3A%2Fword@127.0.0.1:{port}"))
        try:
            await story.store(database)
            assert (await list_runs(database, story.org_id, where)).data == [story.runs["r"]]
        finally:
            await database.close()
    sizes = [len(value.encode()) for _, options in seen for value in options.values()]
    assert max(sizes) < 128 * 1024 < sum(sizes)
