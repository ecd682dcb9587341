"""How long eight agents take on one run with each kind of hold, beside `loose`: python -m benchmarks.parallel"""

import time

import click
import uvloop

from benchmarks.gateway.report import table
from benchmarks.in_process import running_gateway
from tests.support.agents.parallel_agents import COST, work

AGENTS = 8
# In this order, since each run teaches the key.
RUNS = {
    "learned, on a key that has made no call": {"holds": "learned"},
    "learned": {"holds": "learned"},
    "limit": {"holds": "limit"},
    "loose": {"mode": "loose"},
}


async def measure(calls: int, seconds: float) -> None:
    budget, times = 2 * AGENTS * calls * COST, {}
    async with running_gateway() as gateway:
        for number, (name, terms) in enumerate(RUNS.items()):
            began = time.monotonic()
            await work(gateway, f"run-{number}", budget, AGENTS, calls, delay=seconds, **terms)
            times[name] = time.monotonic() - began
        assert len(gateway.seen) == len(RUNS) * AGENTS * calls
        await work(gateway, "runaways", budget, 64, 1000, delay=seconds / 10)
        over = len(gateway.seen) - len(RUNS) * AGENTS * calls - budget / COST
    rows = [(name, f"{taken:.1f} s", f"{taken / times['loose']:.2f}") for name, taken in times.items()]
    table(
        f"{AGENTS} agents, {calls} calls of {seconds:g} s each, on ${budget / 1e9:.2f}", ["", "time", "to loose"], rows
    )
    click.echo(f"64 runaways with learned holds passed the line by {over:g} calls.")


@click.command(help=__doc__)
@click.option("--calls", type=click.IntRange(1, 100), default=4, help="Calls that each agent makes.")
@click.option("--seconds", type=click.FloatRange(0.01, 10), default=1.0, help="The provider's time for a call.")
def main(calls: int, seconds: float) -> None:
    uvloop.run(measure(calls, seconds))


main()
