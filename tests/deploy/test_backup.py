"""The live backup of `runbreaker up` that docs/operations.md describes. test_stack.py restores a cluster."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.deployment import Org, checked, http
from tests.support.embedded import Embedded


@pytest.mark.slow
def test_a_copy_of_the_ledger_file_restores_runs_keys_and_history(embedded, tmp_path):
    org = embedded.new_org()
    headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": "night", "x-recovea-run-budget": "1"}
    checked(
        http.post(f"{org.edges[0]}/runbreaker/v1/charges", json={"amount_usd": "1.25", "label": "x"}, headers=headers)
    )
    receipts = org.receipts("night", "charged")

    backup = tmp_path / "data"
    backup.mkdir()
    with closing(sqlite3.connect(embedded.data / "ledger.sqlite3")) as ledger:
        ledger.execute("VACUUM INTO ?", (str(backup / "ledger.sqlite3"),))
    shutil.copy(embedded.data / "webhook.key", backup)

    with Embedded(tmp_path, {}) as restored:
        refusal = http.post(f"{restored.edges[0]}/runbreaker/v1/check", json={}, headers=headers)
        assert refusal.headers["x-runbreaker-refusal"] == "budget_exceeded"
        assert Org(restored, org.id, org.token).receipts("night", "charged") == receipts
        verified = restored.command("verify")
        assert verified.returncode == 0, verified.stdout + verified.stderr
