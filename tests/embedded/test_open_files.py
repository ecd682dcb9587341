"""`up` with few open files meets more callers than it has room for."""

import resource
import socket
from contextlib import ExitStack, closing

import httpx
import pytest

from tests.support.deployment import checked
from tests.support.embedded import Embedded
from tests.support.processes import eventually
from tests.support.standins.provider import call_c


@pytest.mark.slow
def test_the_callers_beyond_its_room_are_refused_and_the_rest_are_served(tmp_path, provider):
    up = Embedded(tmp_path, provider.environment())
    up.process.options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with up, ExitStack() as crowd:
        org = up.new_org()
        edge, api = (
            crowd.enter_context(_connected(url, token))
            for url, token in ((up.edges[0], org.key), (up.console, org.token))
        )
        for port in up.process.ports:
            callers = [crowd.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(400)]
            assert callers[-1].recv(12) == b"HTTP/1.1 503"
        checked(api.patch("/api/v1/policy", json={"timezone": "Asia/Kathmandu"}))
        checked(api.put("/api/v1/org/caps/day", json={"limit_usd": "5"}))
        checked(edge.post("/v1/chat/completions", json=call_c(), headers={"x-recovea-run-id": "r"}))
        assert eventually(lambda: "served" in api.get("/api/v1/runs/r/receipts").text)
        crowd.close()
        assert eventually(up.process.ready)
    assert up.process.popen.returncode == 0
    assert "Too many open files" not in up.process.output


def _connected(url, token):
    """A client that came before the crowd, and keeps its connection."""
    limits, headers = httpx.Limits(keepalive_expiry=None), {"Authorization": f"Bearer {token}"}
    client = httpx.Client(base_url=url, headers=headers, limits=limits, timeout=60, trust_env=False)
    client.get("/healthz")
    return closing(client)
