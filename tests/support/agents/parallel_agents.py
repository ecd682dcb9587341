"""Agents side by side on one run, as Claude Code's sub-agents are: long cached prompts, and a high output limit."""

import asyncio
import json
from functools import cache

from tests.support.standins.provider import PATHS, RATES

USAGE = {"input_tokens": 75_000, "cached_tokens": 74_500, "output_tokens": 400}
MODELS = {"messages": "claude-sonnet-4-5", "chat": "gpt-5"}


def cost_of(api):
    fresh, output, cached = RATES[MODELS[api]]
    return 500 * fresh + 74_500 * cached + 400 * output


@cache
def _body(api, stream):
    prompt = {"type": "text", "text": "tok " * 75_000}
    if api == "messages":
        prompt["cache_control"] = {"type": "ephemeral"}
    messages = [{"role": "user", "content": [prompt]}]
    return json.dumps({"model": MODELS[api], "max_tokens": 64_000, "stream": stream, "messages": messages}).encode()


async def work(gateway, run, budget, agents, calls, *, api="messages", stream=True, mode=None, holds=None, **behaviour):
    """Each agent makes its calls one after another, until one is refused. `budget` is in nano-dollars."""
    how = {"run": run, "budget": f"{budget / 1e9:.6f}", "mode": mode, "headers": {"x-runbreaker-run-holds": holds}}

    async def agent():
        for _ in range(calls):
            reply = await gateway.call(PATHS[api], _body(api, stream), **how, **USAGE, **behaviour)
            if reply.status != 200:
                assert reply.refusal == (402, "budget_exceeded")
                return

    await asyncio.gather(*(agent() for _ in range(agents)))
