"""How long eight streaming agents take on one run with each hold, beside `loose`: python -m benchmarks.parallel"""

import time

import click
import uvloop

from benchmarks.gateway.report import table
from benchmarks.in_process import running_gateway
from tests.support.agents.parallel_agents import MODELS, USAGE, cost_of, work

AGENTS = 8
RUNS = {"watched": {}, "limit": {"holds": "limit"}, "loose": {"mode": "loose"}}


async def measure(api: str, calls: int, seconds: float, wait: float) -> None:
    budget, times = 2 * AGENTS * calls * cost_of(api), {}
    pace = {"delay": wait, "tokens_per_second": USAGE["output_tokens"] / seconds}
    async with running_gateway() as gateway:
        for name, terms in RUNS.items():
            began = time.monotonic()
            await work(gateway, name, budget, AGENTS, calls, api=api, **pace, **terms)
            times[name] = time.monotonic() - began
        assert gateway.provider.billed(gateway.tag) == len(RUNS) * budget // 2, "every reply must be whole"
    rows = [(name, f"{taken:.1f} s", f"{taken / times['loose']:.2f}") for name, taken in times.items()]
    title = f"{AGENTS} agents on {MODELS[api]}, {calls} calls of {wait:g} + {seconds:g} s each, on ${budget / 1e9:.2f}"
    table(title, ["", "time", "to loose"], rows)


@click.command(help=__doc__)
@click.option("--calls", type=click.IntRange(1, 100), default=4, help="Calls that each agent makes.")
@click.option("--seconds", type=click.FloatRange(0.01, 10), default=1.0, help="The time for which a reply streams.")
@click.option("--wait", type=click.FloatRange(0, 10), default=0.0, help="The time before a reply's first event.")
def main(calls: int, seconds: float, wait: float) -> None:
    for api in MODELS:
        uvloop.run(measure(api, calls, seconds, wait))


main()
