"""`up` with few open files meets more callers than it has room for."""

import json
import resource
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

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
        api = crowd.enter_context(_connected(up.console, org.token))
        # It has yet to send a request: a connection that idles between requests would be closed to make room.
        early = crowd.enter_context(closing(HTTPConnection("127.0.0.1", up.process.ports[0], timeout=60)))
        early.connect()
        at_edge, at_console = (
            [crowd.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(400)][-1]
            for port in up.process.ports
        )
        at_edge.sendall(b"GET /v1/models HTTP/1.1\r\nHost: edge\r\n\r\n")  # the edge first sees whether it is a probe
        assert at_edge.recv(12) == at_console.recv(12) == b"HTTP/1.1 503"
        checked(api.patch("/api/v1/policy", json={"timezone": "Asia/Kathmandu"}))
        checked(api.put("/api/v1/org/caps/day", json={"limit_usd": "5"}))
        headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": "r"}
        early.request("POST", "/v1/chat/completions", json.dumps(call_c()), headers)
        reply = early.getresponse()
        assert (reply.status, bool(json.load(reply)["choices"])) == (200, True)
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
