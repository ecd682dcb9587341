"""Agents side by side on one run, as Claude Code's sub-agents are: long cached prompts, and a high output limit."""

import asyncio
import json

from tests.support.standins.provider import PATHS, RATES

USAGE = {"input_tokens": 75_000, "cached_tokens": 74_500, "output_tokens": 400}
_FRESH, _OUTPUT, _CACHED = RATES["m"]
COST = 500 * _FRESH + 74_500 * _CACHED + 400 * _OUTPUT
_SYSTEM = [{"type": "text", "text": "tok " * 75_000, "cache_control": {"type": "ephemeral"}}]
_BODY = json.dumps(
    {"model": "m", "max_tokens": 64_000, "system": _SYSTEM, "messages": [{"role": "user", "content": "Go on."}]}
).encode()


async def work(gateway, run, budget, agents, calls, *, mode="line", holds="learned", **behaviour):
    """Each agent makes its calls one after another, until one is refused. `budget` is in nano-dollars."""
    how = {"run": run, "budget": f"{budget / 1e9:.6f}", "mode": mode, "headers": {"x-runbreaker-run-holds": holds}}

    async def agent():
        for _ in range(calls):
            reply = await gateway.call(PATHS["messages"], _BODY, **how, **USAGE, **behaviour)
            if reply.status != 200:
                assert reply.refusal == (402, "budget_exceeded")
                return

    await asyncio.gather(*(agent() for _ in range(agents)))
