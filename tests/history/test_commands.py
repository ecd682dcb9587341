"""`sql`, `verify` and `rebuild` as processes, on a data directory whose `up` has stopped."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import pytest

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.settings import HistorySettings
from runbreaker.log.embedded.host import Host
from runbreaker.log.link import Link
from tests.history.ledger import Books, ledger_with_history

LABEL = "\x1b[2J\u202eevil\nline"


def runbreaker(*arguments, stdin=b""):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RUNBREAKER_")}
    command = [sys.executable, "-m", "runbreaker.cli", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=environment, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its last receipt was decided after the history had stopped, as when `up` is killed."""
    data = tmp_path_factory.mktemp("original") / "data"

    async def write():
        async with ledger_with_history(data) as (link, database):
            books = await Books(link, database, "default").found()
            await books.call("top")
            await books.charge("child", 7, parent="top", label=LABEL)
            await books.stored()
        host = Host(data)
        await host.start()
        link = Link(host.log())
        await link.start()
        await Books(link, None, "default").charge("top", 1)
        await link.stop()
        await host.stop()

    asyncio.run(write())
    return data


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my data", symlinks=True)


def test_sql_prints_a_table_with_controls_spelled_out(data):
    statement = "SELECT label, cost_usd FROM receipts WHERE cost_usd > 0 ORDER BY seq"
    assert runbreaker("sql", "--data", data, statement) == (
        0,
        "label                       cost_usd\n-                        0.012500000\n"
        "\\x1b[2J\\u202eevil\\nline  0.000000007\n"
        "-                        0.000000001\n",  # the one that the history had yet to store
        "",
    )


def test_sql_takes_a_file_as_an_editor_saves_it_and_prints_exact_json(data):
    saved = "\ufeff-- a report\r\nSELECT label, cost_usd, seq\r\nFROM receipts WHERE label != '';\r\n".encode()
    status, out, _ = runbreaker("sql", "--data", data, "--json", stdin=saved)
    assert (status, json.loads(out)) == (0, [{"label": LABEL, "cost_usd": "0.000000007", "seq": 7}])


def test_sql_refuses_a_write(data):
    status, out, error = runbreaker("sql", "--data", data, "DROP TABLE receipt_log")
    assert (status, out) == (1, "")
    assert error == "Error: DROP was not run: only SELECT, SHOW, DESCRIBE and EXPLAIN are allowed here.\n"


def test_verify_stores_what_is_left_then_finds_a_change_that_rebuild_repairs(data):
    status, out, _ = runbreaker("verify", "--data", data)
    assert (status, out.splitlines()[1].split()) == (0, ["default", "8", "2", "ok"])

    async def tamper():
        database = Database(HistorySettings.embedded(data))
        await database.command("ALTER TABLE runbreaker.receipt_log UPDATE cost = 0 WHERE 1 SETTINGS mutations_sync = 2")
        await database.close()

    asyncio.run(tamper())
    status, out, _ = runbreaker("verify", "--data", data, "--json")
    [outcome] = json.loads(out)["organizations"]
    assert (status, outcome["fault"]["seq"], outcome["fault"]["run_id"]) == (1, 5, "top")

    assert runbreaker("rebuild", "--data", data)[0] == 0
    assert runbreaker("verify", "--data", data)[0] == 0


def test_rebuild_makes_a_history_that_was_deleted(data):
    shutil.rmtree(data / "history")
    status, out, _ = runbreaker("rebuild", "--data", data, "--json")
    whole = {"org_id": "default", "first_seq": 1, "last_seq": 8, "set_aside": 0}
    assert (status, json.loads(out)) == (0, {"organizations": [whole]})
    assert runbreaker("verify", "--data", data)[0] == 0


@pytest.mark.parametrize(("command", "status"), [(["sql", "SELECT 1"], 1), (["verify"], 2), (["rebuild"], 1)])
def test_a_wrong_directory_is_named_and_not_made(tmp_path, command, status):
    code, _, error = runbreaker(*command, "--data", tmp_path / "typo")
    assert code == status
    assert error.startswith("Error: There is no ")
    assert str(tmp_path / "typo") in error
    assert list(tmp_path.iterdir()) == []
