import psutil

from tests.support.deployment import http
from tests.support.processes import Process, eventually, free_port
from tests.support.provider import call_c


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

        psutil.Process(edge.pid).children()[0].kill()
        eventually(lambda: edge.output.count("Edge on") == 3)
        workers = psutil.Process(edge.pid).children()
    finally:
        status = edge.stop()
    assert status == 0
    assert not any(worker.is_running() for worker in workers)
