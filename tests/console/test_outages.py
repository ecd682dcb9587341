"""The ledger or ClickHouse away, each failed at its client; the probes; and stopping."""

import socket
from concurrent.futures import ThreadPoolExecutor

from runbreaker.log import link
from tests.support.console import history_away, log_away, probe
from tests.support.processes import eventually


def listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def test_without_the_ledger_changes_are_503_and_runs_come_from_the_history(live, acme, monkeypatch):
    acme.trip("known")
    eventually(lambda: acme.rows("/runs?state=tripped"))
    monkeypatch.setattr(link, "CHANGE_TIMEOUT", 0.5)
    with log_away(live.console.context.log):
        change = acme.request("POST", "/keys", {"name": "late"})
        assert (change.refusal, change.headers["Retry-After"]) == ((503, "ledger_unavailable", None), "1")
        assert "may still take effect" in change.text
        assert acme.request("GET", "/org/caps").status == acme.request("GET", "/runs/perhaps").status == 503
        assert acme.get("/runs/known")["state"] == "tripped"
        assert probe(live, "/readyz")[0] == 200
    assert eventually(lambda: "late" in [key["name"] for key in acme.rows("/keys")])


def test_without_the_history_runs_can_be_stopped_and_nothing_is_lost(live, acme, receiver):
    with history_away(live):
        webhook = acme.do("POST", "/webhooks", {"url": receiver.url})
        acme.call("r")
        for path in (
            "/runs",
            "/runs/r/receipts",
            "/spend",
            "/audit",
            "/events",
            f"/webhooks/{webhook['id']}/deliveries",
        ):
            assert acme.request("GET", path).refusal == (503, "history_unavailable", None), path
        assert acme.do("POST", "/runs/r/stop")["state"] == "stopped"
        assert probe(live, "/healthz")[0] == probe(live, "/readyz")[0] == 200
    assert [receipt["kind"] for receipt in acme.wait_for("/runs/r/receipts", 3)] == ["opened", "served", "stopped"]
    assert eventually(receiver.accepted) == ["r"]


def test_a_request_under_way_is_answered_before_the_console_stops(live, acme, restart):
    console = live.console
    with ThreadPoolExecutor() as pool:
        with log_away(console.context.log):
            reply = pool.submit(acme.request, "POST", "/keys", {"name": "just in time"})
            eventually(lambda: console.context.link.backlog)
            stopping = pool.submit(live.stop_console)
            eventually(lambda: not listening(live.port))
        assert reply.result().status == 201
        stopping.result()


def test_metrics_are_served_but_not_through_a_proxy(live, acme, restart):
    restart(console_proxies=1)
    status, text = probe(live, "/metrics")
    assert status == 200
    for name in (
        'runbreaker_console_requests_total{status="201"}',
        "runbreaker_webhook_deliveries",
        "runbreaker_history",
    ):
        assert name in text
    assert probe(live, "/metrics", {"X-Forwarded-For": "192.0.2.1"})[0] == 404
