"""The commands against a running deployment, embedded and on Kafka, while calls go on."""

import asyncio
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal

import pytest

from runbreaker.history.access import open_history
from runbreaker.history.settings import HistorySettings
from tests.support.deployment import http
from tests.support.standins.provider import behave, call_c


def call(org, run_id, parent=None, edge=0):
    headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": run_id, **behave(tag=org.id)}
    headers |= {"x-runbreaker-run-parent": parent, "x-recovea-run-budget": "0.025"} if parent else {}
    url = f"{org.edges[edge % len(org.edges)]}/v1/chat/completions"
    return http.post(url, headers=headers, json=call_c()).status_code


@contextmanager
def load(org):
    """Sub-runs of `top` that each make two calls and are then refused."""
    over = threading.Event()

    def agent():
        for turn in itertools.count():
            assert call(org, f"agent-{turn // 3}", "top", turn) in (200, 402)
            if over.wait(0.1):
                return

    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent)
        try:
            yield
        finally:
            over.set()
        running.result()


def tamper(deployment, statement):
    variables = deployment.variables
    dsn = variables.get("RUNBREAKER_CLICKHOUSE")
    settings = HistorySettings(clickhouse=dsn) if dsn else HistorySettings.embedded(variables["RUNBREAKER_DATA"])

    async def run():
        async with open_history(settings) as database:
            await database.command(statement)

    asyncio.run(run())


def command(deployment, *arguments, status=0):
    done = deployment.command(*arguments, "--json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_verify_rebuild_and_sql_under_load(deployment, org, provider):
    assert call(org, "top") == 200
    [served] = org.receipts("top", "served")
    ours = f"org_id = '{org.id}'"

    with load(org):
        assert command(deployment, "verify", "--org", org.id)["ok"]

        tamper(deployment, f"DELETE FROM runbreaker.receipt_log WHERE {ours} AND seq = {served['seq']}")
        [outcome] = command(deployment, "verify", "--org", org.id, status=1)["organizations"]
        assert (outcome["fault"]["kind"], outcome["fault"]["seq"]) == ("removed", served["seq"])

        assert not any(each["set_aside"] for each in command(deployment, "rebuild")["organizations"])

    checked = command(deployment, "verify")
    assert next(each["runs"] for each in checked["organizations"] if each["org_id"] == org.id) > 1
    [row] = command(deployment, "sql", f"SELECT sum(cost_usd) AS usd FROM receipts WHERE {ours}")
    assert Decimal(row["usd"]).scaleb(9) == provider.billed(org.id)
