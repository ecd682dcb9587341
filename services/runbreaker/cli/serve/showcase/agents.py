"""The demo's script: five agents share a key, each on its own run. Every figure shown is the gateway's own."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import Final

import aiohttp
import click

from runbreaker.cli.serve.showcase.provider import STUCK_TOOL
from runbreaker.schemas.errors import SetupError

_MODEL: Final = "gpt-4o"
_PROMPT: Final = "Carry on with the task. " * 160


@dataclass
class Agent:
    """With no number of turns, it never stops by itself. One that is stuck takes the same step again and again."""

    name: str
    budget: str
    turns: int | None
    parallel: int = 1
    stuck: bool = False
    served: int = 0
    refused: int = 0


async def perform(edge: str, console: str, token: str, *, staying: bool) -> None:
    agents = [
        Agent("triage", "0.10", turns=3),
        Agent("runaway", "0.25", turns=None, parallel=16),
        Agent("stuck", "5.00", turns=None, stuck=True),
        Agent("summarize", "0.25", turns=8),
        Agent("research", "0.50", turns=14),
    ]
    batch = secrets.token_hex(2)
    async with aiohttp.ClientSession() as session:
        session.headers["Authorization"] = f"Bearer {(key := await _make_key(session, console, token))}"
        click.echo(
            "Five agents start, each with a budget. One runs away, 16 calls at a time. One is stuck in a loop.\n"
        )
        await asyncio.gather(*(_work(session, edge, agent, f"{agent.name}-{batch}") for agent in agents))
        click.echo(f"\n{'RUN':<16}{'STATE':<10}{'SERVED':>7}{'REFUSED':>9}{'SPENT':>12}{'BUDGET':>12}")
        for agent in agents:
            async with session.get(f"{edge}/runbreaker/v1/runs/{agent.name}-{batch}") as response:
                run = await response.json()
            money = f"{'$' + run['spent_usd']:>12}{'$' + run['budget_usd']:>12}"
            click.echo(f"{run['id']:<16}{run['state']:<10}{agent.served:>7}{agent.refused:>9}{money}")
    if staying:
        click.echo(_invitation(edge, console, token, key))


async def _make_key(session: aiohttp.ClientSession, console: str, token: str) -> str:
    headers = {"Authorization": f"Bearer {token}"}
    async with session.post(f"{console}/api/v1/keys", json={"name": "demo"}, headers=headers) as response:
        made = await response.json()
    if response.status == 401:
        raise SetupError("That --data has an Owner already. Give its token as --owner-token, or leave --data out.")
    if not response.ok:
        raise SetupError(f"The demo could not make its key: {made['error']['message']}")
    return str(made["secret"])


async def _work(session: aiohttp.ClientSession, edge: str, agent: Agent, run_id: str) -> None:
    headers = {"x-recovea-run-id": run_id, "x-recovea-run-budget": agent.budget, "x-recovea-run-ttl": "3600"}
    headers["x-runbreaker-run-on-loop"] = "stop"
    messages: list[dict[str, object]] = [{"role": "user", "content": _PROMPT}]
    body = {"model": _MODEL, "max_completion_tokens": 1000, "messages": messages}
    if agent.stuck:
        body["tools"] = [{"type": "function", "function": {"name": STUCK_TOOL}}]

    async def loop() -> None:
        while agent.served != agent.turns:
            async with session.post(f"{edge}/v1/chat/completions", json=body, headers=headers) as response:
                reply = await response.json()
            if response.ok:
                agent.served += 1
                said = reply["choices"][0]["message"]
                for call in said.get("tool_calls", ()):
                    messages.extend([said, {"role": "tool", "tool_call_id": call["id"], "content": "1 test failed"}])
            elif response.status == 402:
                agent.refused += 1
                if agent.refused == 1:
                    click.secho(f"{run_id}: 402 {reply['error']['message']}", fg="red")
                return
            else:
                raise SetupError(f"The demo's call got {response.status}: {reply['error']['message']}")

    await asyncio.gather(*(loop() for _ in range(agent.parallel)))
    if not agent.refused:
        (await session.post(f"{edge}/runbreaker/v1/runs/{run_id}/finish")).release()
        click.secho(f"{run_id}: finished after {agent.served} calls", fg="green")


def _invitation(edge: str, console: str, token: str, key: str) -> str:
    return f"""
The console is at {console}. Sign in with {token}

Make a run of your own. The third of these calls is refused:

  export RUNBREAKER_EDGE_URL={edge} RUNBREAKER_KEY={key}
  export RUNBREAKER_CONSOLE_URL={console} RUNBREAKER_TOKEN={token}
  curl $RUNBREAKER_EDGE_URL/v1/chat/completions -H "Authorization: Bearer $RUNBREAKER_KEY" \\
    -H "x-recovea-run-id: mine" -H "x-recovea-run-budget: 0.02" -H "x-recovea-run-ttl: 600" \\
    --json '{{"model": "{_MODEL}", "messages": [{{"role": "user", "content": "Hello"}}]}}'

Ctrl-C stops the demo."""
