"""The console's pages at 10 million receipts against 100,000: python -m benchmarks.history

Two real consoles run side by side, each with its own history, and are asked in turn. Exits 1 if the Runs page or a
run's page takes more than three times as long on the larger.
"""

import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import click

from benchmarks.history_rows import FEATURED, fill
from runbreaker.cli.display import print_table
from runbreaker.console.server import Console
from runbreaker.console.settings import ConsoleSettings
from runbreaker.history.queries.receipts import stored_through
from runbreaker.history.settings import HistorySettings
from runbreaker.log.embedded.feed import EmbeddedFeed
from runbreaker.log.embedded.host import Host
from runbreaker.schemas.commands import Check, CreateKey, Inspect, RunTerms
from runbreaker.schemas.directory import KeyEntry

TOKEN = "the-benchmark's-owner-token-0123456789"
MOST = 3.0
# name: path, words that only a page made from the history has, whether it is held to MOST
PAGES = {
    "Runs": ("/runs", "customer-", True),
    "a run": (f"/run?id={FEATURED}", "part-10", True),
    "Runs, tripped only": ("/runs?state=tripped", "customer-", False),
    "Runs, searched for one old run": (f"/runs?search={FEATURED}", f"/run?id={FEATURED}", False),
}


def serve(data: Path, receipts: int, span: int, pipe: Connection) -> None:
    """In a process of its own, since a process has one chDB engine. Sends its port, and stops when told to."""

    async def run() -> None:
        async with AsyncExitStack() as stack:
            host = Host(data)
            await host.start()
            stack.push_async_callback(host.stop)
            settings = ConsoleSettings(console_port=0, owner_token=TOKEN)
            feed = EmbeddedFeed(data, data / "history" / "position")
            console = Console(settings, HistorySettings.embedded(data), host.log(), feed)
            await console.start("127.0.0.1")
            stack.push_async_callback(console.stop)

            link, database = console.context.link, console.context.database
            key = KeyEntry("default", "key_0", "agents", "0" * 64)
            await link.change(CreateKey(org_id="default", actor="operator", key=key))
            await link.request(Check(org_id="default", key_id=key.id, run=RunTerms(FEATURED, ttl=86_400)))
            report = await link.ask(Inspect(org_id="default", run_ids=[FEATURED]))
            while await stored_through(database, "default") < report.seq:
                await asyncio.sleep(0.1)
            await fill(database, receipts, report.seq, report.runs[0].opened_at, span)
            pipe.send(console.port)
            await asyncio.to_thread(pipe.poll, None)

    asyncio.run(run())


async def measure(ports: list[int], rounds: int) -> dict[str, list[float]]:
    """Each page's median seconds on each console."""
    async with AsyncExitStack() as stack:
        sessions = []
        for port in ports:
            session = aiohttp.ClientSession(f"http://127.0.0.1:{port}", cookie_jar=aiohttp.CookieJar(unsafe=True))
            sessions.append(await stack.enter_async_context(session))
            await session.post("/sign-in", data={"token": TOKEN}, raise_for_status=True)

        async def fetch(session: aiohttp.ClientSession, path: str, words: str) -> float:
            started = time.perf_counter()
            async with session.get(path, raise_for_status=True, allow_redirects=False) as response:
                if words not in await response.text():
                    raise SystemExit(f"{path} does not show {words}")
            return time.perf_counter() - started

        medians = {}
        for name, (path, words, _) in PAGES.items():
            times = [[await fetch(session, path, words) for session in sessions] for _ in range(rounds + 3)]
            medians[name] = [statistics.median(column) for column in zip(*times[3:], strict=True)]
        return medians


@click.command(help=__doc__)
@click.option("--small", default=100_000, show_default=True, help="Receipts in the smaller history.")
@click.option("--large", default=10_000_000, show_default=True, help="Receipts in the larger; about 100 bytes each.")
@click.option("--rounds", default=50, show_default=True, help="Requests for each page on each console.")
def main(small: int, large: int, rounds: int) -> None:
    spawning = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pipes = []
        for receipts in small, large:
            data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-history-")))
            ours, theirs = spawning.Pipe()
            process = spawning.Process(target=serve, args=(data, receipts, small // 2, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            pipes.append(stack.enter_context(ours))
        click.echo(f"Writing {small:,} and {large:,} receipts...", err=True)
        medians = asyncio.run(measure([pipe.recv() for pipe in pipes], rounds))
    heads = ["median", f"{small:,}", f"{large:,}", "ratio", "target"]
    rows = [
        [name, f"{less * 1000:.1f} ms", f"{more * 1000:.1f} ms", f"{more / less:.2f}", MOST if PAGES[name][2] else ""]
        for name, (less, more) in medians.items()
    ]
    print_table(heads, rows, right=heads[1:])
    sys.exit(any(PAGES[name][2] and more / less > MOST for name, (less, more) in medians.items()))


if __name__ == "__main__":
    main()
