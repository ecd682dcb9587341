"""Replays recorded agent runs through an edge, with requests and replies of their sizes and counts."""

from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import msgspec

from runbreaker.edge.call import abandoned
from runbreaker.schemas.money import DOLLAR
from tests.support.gateway import until
from tests.support.standins.provider import PATHS

RUNS = Path(__file__).parents[4] / "shared/cases/runs/swe.jsonl"
MODEL = "google/gemini-3.1-pro-preview"  # listed at the rates that the runs were billed
PATH = "/upstreams/openrouter" + PATHS["chat"]


def read_runs(path=RUNS):
    return [msgspec.json.decode(line) for line in path.read_bytes().splitlines()]


def bill_of(run):
    """In nano-dollars. A step whose dollars were not recorded is taken at the rates of all the others."""
    return sum(
        int(Decimal(billed) * DOLLAR) if billed else (taken - cached) * 2000 + cached * 200 + made * 12_000
        for *_, taken, cached, made, billed in run["steps"]
    )


async def start_edge(gateway):
    upstream = {"base_url": gateway.provider.url + "/v1", "price_list": "openrouter"}
    await gateway.start(upstreams={"openrouter": upstream})


@patch.object(abandoned, "BRIEF_SECONDS", 0.02)  # no more of a stream that is left will come
async def replay(gateway, run, leave_every=0):
    """What the run is charged. A call that is left stops half way through its output, and states no cost."""
    name, messages, size = f"{run['id']}-{leave_every}", [], 0
    for number, (*_, request_bytes, taken, cached, made, _) in enumerate(run["steps"], 1):
        messages.append({"role": "user", "content": "x" * max(0, request_bytes - size - 30)})
        size = max(size, request_bytes)
        body = msgspec.json.encode({"model": MODEL, "messages": messages, "stream": True})
        how = {"input_tokens": taken, "cached_tokens": cached, "output_tokens": made, "tokens_per_chunk": 50}
        leaves = leave_every and number % leave_every == 0
        if leaves:
            how |= {"break_after": max(1, made // 2), "break_by": "stall", "gate": gateway.tag}
        async with gateway.send(PATH, body, run=name, budget="20", **how) as reply:
            assert reply.status == 200, await reply.text()
            await (reply.content.readuntil(b"tok ") if leaves else reply.read())
        for seen in gateway.provider.requests[-8:]:
            seen.body = b"" if seen.done else seen.body  # the stand-in would keep them all

    async def settled():
        row = await gateway.run(name)
        return not row.held and row.spent

    return await until(settled)
