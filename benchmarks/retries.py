"""A healthy run beside 800 loops that retry a tripped one, and beside 800 on /healthz: python -m benchmarks.retries"""

import asyncio
import multiprocessing
import resource
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import uvloop

from benchmarks.gateway.load import SMALL, Connection, Gateway, closed_loop
from benchmarks.gateway.processes import Processes
from benchmarks.gateway.report import table

LOOPS = 800
_WARM_SECONDS = 2.0


def make_noise(port: int, request: bytes, status: int, seconds: float) -> None:
    """Runs as a process of its own, so that the healthy run's client does not wait behind the loops."""

    async def loop(end: float) -> None:
        connection = await Connection.open(Gateway("edge", port))
        while time.monotonic() < end:
            assert await connection.send(request) == status

    async def loops() -> None:
        await asyncio.gather(*(loop(time.monotonic() + seconds) for _ in range(LOOPS)))

    uvloop.run(loops())


def median_beside(gateway: Gateway, request: bytes, status: int, seconds: float) -> float:
    arguments = gateway.port, request, status, seconds + 2 * _WARM_SECONDS
    noise = multiprocessing.get_context("fork").Process(target=make_noise, args=arguments)
    noise.start()
    time.sleep(_WARM_SECONDS)
    times = uvloop.run(closed_loop(gateway, 1, seconds))
    noise.join()
    assert noise.exitcode == 0
    return statistics.median(times)


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(1, 60), default=5.0, help="The length of each measurement.")
def main(seconds: float) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-bench-")))
        gateway = Processes(folder, stack).embedded()
        probes = median_beside(gateway, b"GET /healthz HTTP/1.1\r\nHost: edge\r\n\r\n", 200, seconds)
        retries = median_beside(gateway, gateway.request(SMALL, "tripped", "0"), 402, seconds)
    rows = [
        (name, f"{taken * 1000:.1f} ms", f"{taken / probes:.2f}")
        for name, taken in (("/healthz", probes), ("a tripped run", retries))
    ]
    table(f"A healthy run beside {LOOPS} loops, embedded", ["loops on", "median", "ratio"], rows)


main()
