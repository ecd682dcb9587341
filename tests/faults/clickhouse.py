"""The ClickHouse engine in a process of its own, behind a relay that can fail its clients."""

import re
import select
import socket
import socketserver
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.deployment import http
from tests.support.processes import Process, eventually, free_port

_ROOT = Path(__file__).resolve().parents[2]
_ACCOUNT = {"CLICKHOUSE_USER": "runbreaker", "CLICKHOUSE_PASSWORD": "faults"}


class Relay(socketserver.ThreadingTCPServer):
    """While `away`, every connection is dropped."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = "127.0.0.1", port
        self.dsn = f"http://{':'.join(_ACCOUNT.values())}@127.0.0.1:{self.server_address[1]}"
        self.away = False
        self.trap = None

    def after_insert(self, table, action):
        """Once ClickHouse has stored the next insert into the table, call `action` and lose the answer."""
        self.trap = re.compile(rb"INSERT.{1,60}" + table.encode()), action


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, sprung = self.server, self.request, None
        with suppress(OSError), socket.create_connection(relay.target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or relay.away:
                    return
                if source is client and (trap := relay.trap) and trap[0].search(data):
                    sprung = trap[1]
                elif source is server and sprung and data.startswith(b"HTTP/1.1 200"):
                    relay.trap = None
                    sprung()
                    return
                (server if source is client else client).sendall(data)


@contextmanager
def clickhouse(folder):
    port = free_port()
    arguments = ["-m", "tests.deploy.clickhouse_front", port, folder / "clickhouse"]
    front = Process(arguments, _ACCOUNT, folder / "clickhouse.log", [port], sys.executable, cwd=_ROOT)

    def listening():
        assert front.running, front.output
        with suppress(httpx.TransportError):
            return http.get(front.url)

    try:
        front.start()
        eventually(listening, 120, "that ClickHouse listens")
        with Relay(port) as relay:
            threading.Thread(target=relay.serve_forever, args=(0.05,)).start()
            try:
                yield relay
            finally:
                relay.shutdown()
    finally:
        front.kill()
