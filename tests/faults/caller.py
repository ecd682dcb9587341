"""Makes requests through the edges, and keeps a record of each."""

import re
import time
from dataclasses import dataclass, field
from itertools import count

import httpx

from runbreaker.schemas.money import format_usd
from tests.faults.evidence import Attempt, Billed
from tests.support.standins.provider import PATHS, behave, call_c

PATIENCE = 300  # seconds: longer than any outage, so that only a hang runs it out
_TOOL_HOLD = 5_000_000
_CUT = re.compile("budget_exceeded|budget_unverifiable|run_stopped|run_paused")
_HANG_UP_AT = 8  # lines of a stream


@dataclass(frozen=True)
class Terms:
    """Whose request it is, and on which run."""

    org_id: str
    key_id: str
    secret: str
    capped: bool = False
    run_id: str = ""
    run_headers: dict = field(default_factory=dict)
    tags: str = ""  # each after a comma

    def headers(self, tag):
        run = {"x-recovea-run-id": self.run_id} | self.run_headers if self.run_id else {}
        return {"Authorization": f"Bearer {self.secret}", "x-runbreaker-tags": f"call={tag}{self.tags}"} | run


class Caller:
    """For any number of threads. `edges` are the processes, so that each attempt can name the life that took it."""

    def __init__(self, edges, stopping):
        self.edges = edges
        self.attempts = []
        self.tool_bill = {}
        self._stopping = stopping
        self._tags = count(1)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._http = httpx.Client(timeout=PATIENCE, trust_env=False, limits=limits)

    def close(self):
        self._http.close()

    def call(self, terms, edge, kind="plain", api="chat", seconds=0.0, tokens=500, **fields):
        """Call C. The provider writes so many tokens, in so many seconds. The caller never repeats it."""
        attempt = self._begin(terms, kind)
        attempt.tokens = tokens
        pace = {"delay": seconds} if kind == "plain" else {"chunk_delay": seconds * 50 / tokens, "tokens_per_chunk": 50}
        headers = terms.headers(attempt.tag) | behave(tag=attempt.tag, output_tokens=tokens, **pace)
        self._send(attempt, edge, PATHS[api], headers, call_c(api, stream=kind != "plain", **fields))
        return attempt

    def check(self, terms, edge):
        attempt = self._begin(terms, "check")
        self._send(attempt, edge, "/runbreaker/v1/check", terms.headers(attempt.tag), {})
        return attempt

    def charge(self, terms, edge, cost):
        attempt = self._begin(terms, "charge")
        self.tool_bill[attempt.tag] = [Billed(time.time(), cost)]
        self._insist(attempt, terms, edge, "charges", {"amount_usd": format_usd(cost)})
        return attempt

    def use_tool(self, terms, edge, cost, seconds):
        """Hold, run the tool, settle. A long outage outlasts the hold, and the settlement then corrects its lapse."""
        attempt = self._begin(terms, "hold")
        held = self._insist(attempt, terms, edge, "holds", {"amount_usd": format_usd(_TOOL_HOLD), "ttl_seconds": 10})
        if attempt.status == 200:
            self.tool_bill[attempt.tag] = [Billed(time.time(), cost)]
            time.sleep(seconds)
            self._insist(attempt, terms, edge + 1, f"holds/{held['id']}/settle", {"amount_usd": format_usd(cost)})
        return attempt

    def open_run(self, terms, edge):
        """The run's token, or None in an outage."""
        aside = Attempt(f"open-{terms.run_id}", "open", terms.org_id, terms.key_id, terms.run_id, True)
        opened = self._send(aside, edge, "/runbreaker/v1/runs", terms.headers(aside.tag), {})
        assert aside.status in (0, 201, 503), aside
        return opened and opened["token"]

    def finish(self, terms, edge):
        """Not an attempt to spend, so it is left off the record."""
        aside = Attempt(f"finish-{terms.run_id}", "finish", terms.org_id, terms.key_id, terms.run_id, True)
        self._insist(aside, terms, edge, f"runs/{terms.run_id}/finish", {})

    def _begin(self, terms, kind):
        limited = bool(terms.run_id) or terms.capped
        attempt = Attempt(f"c{next(self._tags)}", kind, terms.org_id, terms.key_id, terms.run_id, limited)
        self.attempts.append(attempt)
        return attempt

    def _insist(self, attempt, terms, edge, route, body):
        """Repeat the request, at one edge after another, until it has a definite answer."""
        headers = terms.headers(attempt.tag) | {"Idempotency-Key": attempt.tag}
        deadline = time.monotonic() + PATIENCE
        while True:
            answer = self._send(attempt, edge, f"/runbreaker/v1/{route}", headers, body)
            if attempt.decided or attempt.status not in (0, 503) or self._stopping.wait(0.3):
                return answer
            assert time.monotonic() < deadline, f"no answer to {route} in {PATIENCE} s: {attempt}"
            edge += 1

    def _send(self, attempt, edge, path, headers, body):
        attempt.edge = edge % len(self.edges)
        process = self.edges[attempt.edge]
        attempt.life, attempt.status, attempt.refusal, attempt.scope = process.pid, 0, "", ""
        attempt.decided, answer = False, None
        try:
            with self._http.stream("POST", process.url + path, headers=headers, json=body) as response:
                if response.status_code == 200 and attempt.kind == "hang-up":
                    list(zip(range(_HANG_UP_AT), response.iter_lines(), strict=False))
                elif response.read() and response.is_success and attempt.kind in ("hold", "open"):
                    answer = response.json()
                elif response.is_success and attempt.kind == "stream" and (cut := _CUT.search(response.text)):
                    attempt.cut = cut[0]
        except httpx.TimeoutException:
            raise AssertionError(f"an edge hung for {PATIENCE} s: {attempt}") from None
        except httpx.TransportError:
            pass
        else:
            attempt.status = response.status_code
            attempt.refusal = response.headers.get("x-runbreaker-refusal", "")
            attempt.scope = response.headers.get("x-recovea-budget-scope", "")
            attempt.decided = "x-runbreaker-call-id" in response.headers
        attempt.ended = time.time()
        return answer
