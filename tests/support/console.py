"""A real console on a real embedded ledger and chDB, in a thread; and a client that holds it to its OpenAPI file."""

import asyncio
import json
import re
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple
from unittest import mock
from urllib.parse import quote

import pytest
from jsonschema import Draft202012Validator

from runbreaker.console.api.openapi import FILE
from runbreaker.console.server import Console
from runbreaker.console.settings import ConsoleSettings
from runbreaker.history.clickhouse.database import HistoryUnavailableError
from runbreaker.history.queries.receipts import stored_through
from runbreaker.history.settings import HistorySettings
from runbreaker.log.embedded.feed import EmbeddedFeed
from runbreaker.log.embedded.host import Host
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Admit, Bill, Inspect, Quote, RunTerms, Settle
from runbreaker.schemas.money import parse_usd
from tests.support.processes import eventually

OWNER_TOKEN = "owner-token-of-the-console-tests"
SPEC = json.loads(FILE.read_text())


@contextmanager
def log_away(log):
    async def fail(partition, record):
        raise LogUnavailableError("the log is out of reach")

    with mock.patch.object(log, "append", fail):
        yield


def probe(server, path, headers=None):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def escaped(text):
    return quote(text, safe="")


def conform(value, schema):
    Draft202012Validator(schema | {"components": SPEC["components"]}).validate(value)


class Reply(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"], self.json["error"]["param"]


def _hold_to_spec(method, path, reply):
    templates = [each for each in SPEC["paths"] if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", each), path)]
    if templates and (operation := SPEC["paths"][templates[0]].get(method.lower())):
        response = operation["responses"][str(reply.status)]
        if "$ref" in response:
            response = SPEC["components"]["responses"][response["$ref"].rpartition("/")[2]]
        kind = reply.headers.get_content_type()
        conform(reply.json if kind == "application/json" else reply.text, response["content"][kind]["schema"])


class Client:
    def __init__(self, server, token):
        self.server = server
        self.token = token

    def send(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        signed = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, f"/api/v1{path}", payload, signed | (headers or {}))
        return connection

    def request(self, method, path, body=None, headers=None):
        connection = self.send(method, path, body, headers)
        response = connection.getresponse()
        endless = response.headers.get_content_type() == "text/event-stream"
        reply = Reply(response.status, response.headers, "" if endless else response.read().decode())
        response.close()
        connection.close()
        _hold_to_spec(method, f"/api/v1{path.partition('?')[0]}", reply)
        return reply

    def do(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.status in (200, 201), reply.text
        return reply.json

    def get(self, path):
        return self.do("GET", path)

    def rows(self, path):
        return self.get(path)["data"]

    def wait_for(self, path, count):
        """The rows of a list that the history fills, once there are this many."""
        eventually(lambda: len(self.rows(path)) >= count)
        return self.rows(path)

    def member(self, role):
        member = self.do("POST", "/members", {"name": role, "role": role})
        client = Client(self.server, member["token"])
        client.member_id = member["id"]
        return client


class Tenant(Client):
    """The Owner of a fresh organization with one key."""

    def __init__(self, live):
        made = Client(live, OWNER_TOKEN).do("POST", "/orgs", {"name": "Acme"})
        super().__init__(live, made["owner_token"])
        self.org_id = made["id"]
        self.key_id = self.do("POST", "/keys", {"name": "agents"})["id"]

    def call(self, run_id, cost="0.01", *, budget="1", parent="", tags=None, model="m", estimated=False):
        """Do what an edge does for one call. Returns the ledger's verdict."""
        whose = {"org_id": self.org_id, "key_id": self.key_id}
        terms = RunTerms(run_id, parse_usd(budget), parent_id=parent)
        admit = Admit(**whose, run=terms, tags=tags or {}, model=model, quote=Quote(parse_usd(cost)))
        verdict = self.server.run(self.server.link.request(admit))
        if verdict.outcome == "admitted":
            bill = Bill(parse_usd(cost), estimated, model, input_tokens=1000, output_tokens=500)
            self.server.run(self.server.link.end_and_wait(Settle(**whose, counter=admit.counter, bill=bill)))
        return verdict

    def stored(self):
        """Return once the history has all that the ledger has recorded."""
        head = self.server.run(self.server.link.ask(Inspect(org_id=self.org_id), 60)).seq
        database = self.server.console.context.database
        eventually(lambda: self.server.run(stored_through(database, self.org_id)) >= head)

    def trip(self, run_id, **terms):
        """Exactly one event, `run.tripped`, given a policy with no warnings."""
        self.call(run_id, "0.02", budget="0.01", **terms)


class LiveConsole:
    def __init__(self, data, *, adopt=True):
        self.data = data
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.console = None
        self.port = 0
        self.run(self._start_ledger(adopt))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    async def _start_ledger(self, adopt):
        self.host = Host(self.data, adopt=adopt)
        await self.host.start()
        self.link = Link(self.host.log())
        await self.link.start()

    def restart(self, **settings):
        """(Re)start the console, on the port that it had."""
        self.stop_console()
        usual = {"console_port": self.port, "owner_token": OWNER_TOKEN, "webhook_allow_private": True}
        self.run(self._start_console(ConsoleSettings(**usual | settings)))

    async def _start_console(self, settings):
        self.feed = EmbeddedFeed(self.data, self.data / "history" / "position")
        console = Console(settings, HistorySettings.embedded(self.data), self.host.log(), self.feed)
        await console.start("127.0.0.1")
        self.console, self.port = console, console.port

    def stop_console(self):
        if self.console:
            self.run(self.console.stop())
            self.console = None

    def close(self):
        self.stop_console()
        self.run(self.link.stop())
        self.run(self.host.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@contextmanager
def history_away(live):
    async def fail(*arguments):
        raise HistoryUnavailableError("ClickHouse is out of reach")

    with pytest.MonkeyPatch.context() as patch:
        for method in ("read", "insert"):
            patch.setattr(live.console.context.database.engine, method, fail)
        yield
