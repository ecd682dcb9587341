"""What recorded agent runs are charged, beside their bills: python -m benchmarks.recorded_runs FILE"""

import statistics
import tempfile
from pathlib import Path

import click
import uvloop

from tests.support.agents.recorded_runs import RUNS, bill_of, read_runs, replay, start_edge
from tests.support.gateway import Gateway
from tests.support.standins.provider import StandIn


async def measure(file: Path, data: Path, provider: StandIn) -> None:
    runs, gateway = read_runs(file), Gateway(data, provider)
    await gateway.open()
    await start_edge(gateway)
    try:
        print(f"{len(runs)} runs, {sum(len(run['steps']) for run in runs):,} calls. Each run's charge to its bill:")
        for title, leave_every in ("every call read", 0), ("every tenth call left", 10):
            ratios = []
            for run in runs:
                ratios.append(await replay(gateway, run, leave_every) / bill_of(run))
                provider.requests.clear()
            print(
                f"{title}: least {min(ratios):.3f}, median {statistics.median(ratios):.3f}, most {max(ratios):.3f}; "
                f"{ratios.count(1)} exact, {sum(ratio < 1 for ratio in ratios)} below 1, "
                f"{sum(ratio > 1.3 for ratio in ratios)} above 1.3"
            )
    finally:
        await gateway.close()


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=RUNS)
def main(file: Path) -> None:
    provider = StandIn().start()
    try:
        with tempfile.TemporaryDirectory() as data:
            uvloop.run(measure(file, Path(data), provider))
    finally:
        provider.stop()


if __name__ == "__main__":
    main()
