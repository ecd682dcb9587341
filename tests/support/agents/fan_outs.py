"""Agents that make a few cheap calls and then many dear ones at once, each with the most that it may be billed."""

import asyncio
import json
import uuid
from dataclasses import dataclass, field
from itertools import cycle

import aiohttp

from tests.support.deployment import checked, http
from tests.support.standins.provider import PATHS, behave

PROMPT = "tok " * 1000
MESSAGES = [{"role": "user", "content": PROMPT}]
LIMITED = {"model": "gpt-4o", "max_tokens": 16_000, "messages": MESSAGES}
UNLIMITED = {"model": "gpt-5", "messages": MESSAGES}
SEARCHING = {"model": "gpt-5", "input": PROMPT, "max_output_tokens": 1000, "tools": [{"type": "web_search"}]}
_CACHED = [{"type": "text", "text": "tok " * 25_000, "cache_control": {"type": "ephemeral"}}]
CACHING = {"model": "claude-sonnet-4-5", "max_tokens": 500, "system": _CACHED, "messages": MESSAGES}
LEARNED = {"x-runbreaker-run-holds": "learned"}


@dataclass
class FanOut:
    """`line` and `worst` are in dollars. `under` is what draws the line: a run, its parent, a key's runs or its cap."""

    body: dict
    dear: dict
    worst: float
    line: float = 1
    api: str = "chat"
    under: str = "run"
    cheap: dict = field(default_factory=lambda: {"output_tokens": 5})
    headers: dict = field(default_factory=dict)
    calls: int = 64
    slack: float = 0  # what the promise allows beyond the line and one call

    @property
    def bound(self):
        return self.line + self.worst + self.slack


_FULL, _ENDLESS = {"output_tokens": 16_000}, {"output_tokens": 128_000}
FAN_OUTS = {
    "a run": FanOut(LIMITED, _FULL, 0.1625),
    "a run with limit holds": FanOut(LIMITED, _FULL, 0.1625, headers={"x-runbreaker-run-holds": "limit"}),
    "a key's own run": FanOut(LIMITED, _FULL, 0.1625, under="session"),
    "a learned run": FanOut(LIMITED, _FULL, 0.1625, headers=LEARNED, slack=1),
    "a learned run's cap": FanOut(LIMITED, _FULL, 0.1625, under="cap", headers=LEARNED | {"x-recovea-run-id": "r"}),
    "a learned run's parent": FanOut(LIMITED, _FULL, 0.1625, under="parent", headers=LEARNED),
    "a cache that stops hitting": FanOut(
        CACHING,
        {"input_tokens": 25_000, "cache_write_tokens": 25_000},
        0.10125,
        api="messages",
        cheap={"input_tokens": 25_000, "cached_tokens": 25_000},
    ),
    "no output limit": FanOut(UNLIMITED, _ENDLESS, 1.28125, line=5),
    "no output limit, under a cap": FanOut(UNLIMITED, _ENDLESS, 1.28125, line=5, under="cap"),
    "searches": FanOut(SEARCHING, {"searches": 30, "output_tokens": 1000}, 0.61125, line=5, api="responses"),
    "streams": FanOut(
        LIMITED | {"stream": True, "max_tokens": 8000},
        {"output_tokens": 8000, "tokens_per_second": 1000, "tokens_per_chunk": 100},
        0.0825,
        calls=24,
        slack=24 * 2 * 0.01,
    ),
}


def prepare(fan_out, org):
    """Draw its line, and give the headers of its calls."""
    line, key = f"{fan_out.line:g}", org.key
    run = {"x-recovea-run-id": "r", "x-recovea-run-budget": line}
    if fan_out.under == "session":
        key, run = org.new_key(runs={"from": "session", "budget_usd": line})[1], {"session-id": "s"}
    elif fan_out.under == "cap":
        checked(org.api("PUT", f"/keys/{org.key_id}/caps/day", json={"limit_usd": line}))
        org.sync()
        run = {}
    elif fan_out.under == "parent":
        parent = {"x-recovea-run-id": "parent", "x-recovea-run-budget": line, "x-runbreaker-run-holds": "limit"}
        checked(http.post(f"{org.edges[0]}/runbreaker/v1/check", headers={"authorization": f"Bearer {key}"} | parent))
        run["x-runbreaker-run-parent"] = "parent"
    return {"authorization": f"Bearer {key}"} | run | fan_out.headers


async def fan_out_on(fan_out, edges, headers, provider, midway=None):
    """The dear calls' replies, as status and body, and the provider's whole bill in dollars.

    `midway` is awaited once the first of them has reached the provider.
    """
    tag, turns, body = uuid.uuid4().hex, cycle(edges), json.dumps(fan_out.body).encode()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def call(**how):
            async with session.post(
                next(turns) + PATHS[fan_out.api], data=body, headers=headers | behave(tag=tag, **how)
            ) as reply:
                return reply.status, await reply.read()

        for _ in range(3):
            assert (await call(**fan_out.cheap))[0] == 200
        replies = asyncio.gather(*(call(**fan_out.dear, delay=0.1) for _ in range(fan_out.calls)))
        if midway is not None:
            while len(provider.seen(tag)) <= 3:
                await asyncio.sleep(0.01)
            await midway()
        return await replies, provider.billed(tag) / 10**9
