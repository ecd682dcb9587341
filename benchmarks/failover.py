"""How long calls go unserved when the ledger worker that holds all the runs is killed, or told to stop.

One organization, so that one partition holds every run; all of them open, so that all are loaded at a take-over; and a
survivor with nothing of that partition on disk. Admissions are asked for as an edge asks, every 20 ms.
"""

import asyncio
import itertools
import logging
import secrets
import shutil
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import uvloop

from infra.local.kafka import STEADY_JVM, LocalKafka, free_ports
from infra.local.roles import Role
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Admit, Bill, CreateKey, CreateOrg, Inspect, Quote, RunTerms, Settle
from runbreaker.schemas.directory import KeyEntry, MemberEntry
from runbreaker.schemas.fields import MAX_TTL, partition_of
from runbreaker.schemas.money import DOLLAR

ORG, KEY, COST = "bench", "key", 1000
PATIENCE = 300


async def call(link: Link, run_id: str) -> bool:
    admit = Admit(org_id=ORG, key_id=KEY, run=RunTerms(run_id, DOLLAR, MAX_TTL), model="m", quote=Quote(COST))
    try:
        verdict = await link.request(admit)
    except LogUnavailableError:
        return False
    assert verdict.outcome == "admitted", verdict
    link.end(Settle(counter=admit.counter, org_id=ORG, key_id=KEY, bill=Bill(COST, model="m")))
    return True


async def served_call(link: Link, run_id: str) -> None:
    async with asyncio.timeout(PATIENCE):
        while not await call(link, run_id):
            await asyncio.sleep(0.02)


async def open_runs(link: Link, numbers: range) -> None:
    remaining = iter(numbers)

    async def caller() -> None:
        for number in remaining:
            await served_call(link, f"run-{number}")
            if number % 100_000 == 99_999:
                click.echo(f"{number + 1:,} runs open", err=True)

    await asyncio.gather(*(caller() for _ in range(256)))


async def longest_gap(link: Link, victim: Role, how: signal.Signals) -> float:
    """The longest time without an admission, from the signal until calls made after the victim's exit are served."""
    served, recovered = [time.monotonic()], asyncio.Event()

    async def probe(after_exit: bool) -> None:
        if await call(link, "probe"):
            served.append(time.monotonic())
            if after_exit:
                recovered.set()

    victim.process.send_signal(how)
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as probes:
        while not recovered.is_set():
            probes.create_task(probe(not victim.running))
            await asyncio.sleep(0.02)
    return max(later - earlier for earlier, later in itertools.pairwise(served))


async def owner_of(workers: dict[Role, Path], partition: int) -> Role:
    series = f'runbreaker_ledger_lag_records{{partition="{partition}"}} 0.0'
    async with asyncio.timeout(PATIENCE):
        while True:
            if all(worker.get("/readyz") for worker in workers):
                for worker in workers:
                    if series in (worker.get("/metrics") or ""):
                        return worker
            await asyncio.sleep(0.2)


async def trial(link: Link, workers: dict[Role, Path], partition: int, how: signal.Signals, runs: int) -> float:
    victim = await owner_of(workers, partition)
    await served_call(link, "probe")
    gap = await longest_gap(link, victim, how)
    sample = [f"run-{number}" for number in range(0, runs, max(1, runs // 400))][:400]
    report = await link.ask(Inspect(org_id=ORG, run_ids=sample), timeout=PATIENCE)
    assert [run.spent for run in report.runs] == [COST] * len(sample), "a run's spend did not survive"
    shutil.rmtree(workers[victim])
    victim.start()
    return gap


async def measure(settings: KafkaSettings, folder: Path, sizes: list[int], repeats: int, stack: ExitStack) -> None:
    layout = await migrate(settings, TopicSettings())
    workers = {}
    for port in free_ports(2):
        own = {"kafka": settings.kafka, "topic_prefix": settings.topic_prefix, "data": folder / str(port)}
        worker = Role("ledger", port, own, folder / f"{port}.log")
        workers[worker] = folder / str(port)
        stack.callback(worker.stop)
        worker.start()
    for worker in workers:
        worker.wait_until_ready()
    link = Link(KafkaLog(settings))
    await link.start()
    try:
        await link.change(CreateOrg(org_id=ORG, actor="", name=ORG, owner=MemberEntry(ORG, "o", "o", "owner", "0")))
        await link.change(CreateKey(org_id=ORG, actor="", key=KeyEntry(ORG, KEY, KEY, "1")))
        partition, first = partition_of(ORG, layout.partitions), {}
        click.echo(f"| open runs | signal | longest of {repeats} gaps | to the first size |\n| --- | --- | --- | --- |")
        for done, runs in itertools.pairwise([0, *sizes]):
            await open_runs(link, range(done, runs))
            for how in (signal.SIGKILL, signal.SIGTERM):
                gap = max([await trial(link, workers, partition, how, runs) for _ in range(repeats)])
                click.echo(f"| {runs:,} | {how.name} | {gap:.1f} s | {gap / first.setdefault(how, gap):.1f}x |")
    finally:
        await link.stop()


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(1), multiple=True, default=(1000, 100_000, 1_000_000), show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=2, show_default=True)
@click.option("--kafka", help="A running broker to use, in place of a new one.")
def main(runs: tuple[int, ...], repeats: int, kafka: str | None) -> None:
    logging.basicConfig(level=logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-failover-")))
        kafka = kafka or stack.enter_context(LocalKafka(folder / "kafka", jvm=STEADY_JVM)).bootstrap
        settings = KafkaSettings(kafka=kafka, topic_prefix=f"failover-{secrets.token_hex(4)}")
        uvloop.run(measure(settings, folder, sorted(runs), repeats, stack))


if __name__ == "__main__":
    main()
