"""The CPU that a stream costs when its events come one at a time, as a model's do: python -m benchmarks.paced"""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import psutil
import uvloop

from benchmarks.gateway.load import CALLS_A_RUN, Gateway, agents_call, closed_loop
from benchmarks.gateway.processes import Processes
from benchmarks.gateway.report import table
from benchmarks.gateway.servers import PACE_SECONDS, PACED_EVENTS
from tests.support.tools.release import COMMITS, LATEST, install_release

AGENTS = 50
BODIES = [agents_call(70 + turn, user="paced") for turn in range(CALLS_A_RUN)]


async def cpu_of_a_call(gateway: Gateway, seconds: float) -> float:
    process = psutil.Process(gateway.pid)
    before = sum(process.cpu_times()[:2])
    calls = len(await closed_loop(gateway, AGENTS, seconds, *BODIES))
    return (sum(process.cpu_times()[:2]) - before) / calls


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1, 20), default=5, help="The gateways take turns, and the median counts.")
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory(prefix="runbreaker-bench-") as folder, ExitStack() as stack:
        processes = Processes(Path(folder), stack)
        released = processes.embedded(COMMITS[LATEST], str(install_release(Path(folder) / "release", LATEST).program))
        gateways = [released, processes.embedded("runbreaker"), processes.forwarder()]
        turns = [[uvloop.run(cpu_of_a_call(gateway, 5)) for gateway in gateways] for _ in range(rounds)]
        processes.check_receipts()
    medians = [statistics.median(each) for each in zip(*turns, strict=True)]
    table(
        f"{AGENTS} agents, 200 KB conversations, {PACED_EVENTS} events {PACE_SECONDS * 1000:g} ms apart",
        ["", "CPU a call", f"to {released.name}"],
        [
            (each.name, f"{cpu * 1000:.1f} ms", f"{cpu / medians[0]:.2f}")
            for each, cpu in zip(gateways, medians, strict=True)
        ],
    )


main()
