import psutil

from tests.support.deployment import http
from tests.support.processes import Process, eventually, free_port
from tests.support.standins.provider import call_c


def counted(edge):
    """By one scrape, on a new connection."""
    lines = http.get(f"{edge.url}/metrics", headers={"Connection": "close"}).text.splitlines()
    values = dict(line.removeprefix("runbreaker_edge_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
    series = ('calls_total{outcome="served"}', 'refusals_total{code="budget_exceeded"}', "ready")
    return tuple(float(values[name]) for name in series)


def test_workers_share_a_port_and_one_budget_and_a_dead_one_is_replaced(cluster, provider, tmp_path):
    org, port = cluster.new_org(), free_port()
    variables = cluster.variables | provider.environment()
    edge = Process(["edge", "--workers", 2, "--edge-port", port], variables, tmp_path / "edge.log", [port]).start()
    try:
        eventually(lambda: edge.output.count("Edge on") == 2)
        headers = {"Authorization": f"Bearer {org.key}", "Connection": "close"}
        headers |= {"x-recovea-run-id": "r", "x-recovea-run-budget": "0.105"}
        replies = [http.post(f"{edge.url}/v1/chat/completions", json=call_c(), headers=headers) for _ in range(30)]
        assert [reply.status_code for reply in replies] == [200] * 10 + [402] * 20
        assert len({reply.headers["x-runbreaker-call-id"].split("-")[0] for reply in replies}) == 2

        assert [counted(edge) for _ in range(8)] == [(10, 20, 1)] * 8

        psutil.Process(edge.pid).children()[0].kill()
        eventually(lambda: edge.output.count("Edge on") == 3)
        assert counted(edge)[:2] == (10, 20)
        workers = psutil.Process(edge.pid).children()
    finally:
        status = edge.stop()
    assert status == 0
    assert not any(worker.is_running() for worker in workers)
