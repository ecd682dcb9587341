"""Checks a running deployment from outside: a run is stopped at its line, and the console has its receipts.

    RUNBREAKER_OWNER_TOKEN=... python3 infra/smoke.py [--edge URL] [--console URL] [--model NAME]

It needs only the standard library. It leaves behind a revoked key, two runs and a charge of $0.000001.
"""

import argparse
import json
import os
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

BUDGET = "0.000001"
PATIENCE_SECONDS = 60


class SmokeError(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    request: str
    status: int
    refusal: str | None
    text: str

    def expect(self, status: int, refusal: str | None = None) -> "Reply":
        if (self.status, self.refusal) != (status, refusal):
            raise SmokeError(f"{self.request} answered {self.status}, not {refusal or status}: {self.text[:500]}")
        return self

    def json(self) -> Any:
        return json.loads(self.text)


@dataclass(frozen=True)
class Server:
    url: str
    token: str

    def ask(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Reply:
        url = self.url.rstrip("/") + path
        sent = {"authorization": f"Bearer {self.token}", "content-type": "application/json", **(headers or {})}
        data = None if body is None else json.dumps(body).encode()
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, data, sent, method=method), timeout=120)
        except urllib.error.HTTPError as error:
            reply = error
        except (OSError, ValueError) as error:
            raise SmokeError(f"{method} {url} got no answer: {error}") from None
        with reply:
            text = reply.read().decode(errors="replace")
            return Reply(f"{method} {url}", reply.status, reply.headers["x-runbreaker-refusal"], text)


def eventually(check: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            check()
            return
        except SmokeError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)


def run_headers(run: str) -> dict[str, str]:
    return {"x-recovea-run-id": run, "x-recovea-run-budget": BUDGET, "x-recovea-run-ttl": "60"}


def trip(edge: Server, run: str, model: str | None) -> None:
    def check(name: str) -> Reply:
        return edge.ask("POST", "/runbreaker/v1/check", {}, run_headers(name))

    eventually(lambda: check(run).expect(200))
    print("ok  the ledger opened a run")
    if model:
        call = {"model": model, "messages": [{"role": "user", "content": "Say OK."}], "max_completion_tokens": 16}
        edge.ask("POST", "/v1/chat/completions", call, run_headers(run)).expect(200)
        print(f"ok  {model} answered through the edge")
    else:
        charge = {"amount_usd": BUDGET, "label": "smoke test"}
        edge.ask("POST", "/runbreaker/v1/charges", charge, run_headers(run)).expect(200)
    check(run).expect(402, "budget_exceeded")
    check(f"{run}-sibling").expect(200)
    edge.ask("POST", f"/runbreaker/v1/runs/{run}-sibling/finish", {}).expect(200)
    print("ok  the run was stopped at its line, and another went on")


def compare_history(console: Server, run: str, spent: Decimal) -> None:
    receipts = console.ask("GET", f"/api/v1/runs/{run}/receipts").expect(200).json()["data"]
    kinds = [receipt["kind"] for receipt in receipts]
    total = sum(Decimal(receipt["cost_usd"]) for receipt in receipts)
    if not {"opened", "tripped", "refused"} <= set(kinds) or total != spent:
        raise SmokeError(f"The ledger says that {run} spent ${spent:f}, but its receipts are {kinds}, for ${total:f}.")


def smoke(edge_url: str, console: Server, model: str | None) -> None:
    run = f"smoke-{uuid.uuid4().hex[:12]}"
    key = console.ask("POST", "/api/v1/keys", {"name": run}).expect(201).json()
    print("ok  the console made a key")
    edge = Server(edge_url, key["secret"])
    try:
        trip(edge, run, model)
        spent = Decimal(edge.ask("GET", f"/runbreaker/v1/runs/{run}").expect(200).json()["spent_usd"])
        eventually(lambda: compare_history(console, run, spent))
        print(f"ok  the receipts of {run} add up to the ledger's ${spent:f}")
        console.ask("GET", "/").expect(200)
        print("ok  the console serves its pages")
    finally:
        revoked = console.ask("DELETE", f"/api/v1/keys/{key['id']}")
    revoked.expect(200)
    eventually(lambda: edge.ask("POST", "/runbreaker/v1/check", {}, run_headers(run)).expect(401, "invalid_api_key"))
    print("ok  the key was revoked")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--edge", default="http://127.0.0.1:8400", help="default: %(default)s")
    parser.add_argument("--console", default="http://127.0.0.1:8401", help="default: %(default)s")
    parser.add_argument("--model", help="in place of the charge, make one short paid call to this OpenAI model")
    arguments = parser.parse_args()
    token = os.environ.get("RUNBREAKER_OWNER_TOKEN", "").strip()
    if not token:
        parser.error("set RUNBREAKER_OWNER_TOKEN to the token of an Owner or an Admin")
    try:
        smoke(arguments.edge, Server(arguments.console, token), arguments.model)
    except SmokeError as error:
        sys.exit(f"FAILED  {error}")


if __name__ == "__main__":
    main()
