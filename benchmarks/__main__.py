"""runbreaker beside its floors and its peers, in one run against one instant provider: make bench"""

import logging
import resource
import signal
import tempfile
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import click
import uvloop

from benchmarks.gateway import measures, peers, worker
from benchmarks.gateway.load import AGENT, Gateway, rate
from benchmarks.gateway.processes import Processes
from benchmarks.gateway.report import Targets, chart, table

PARTS = ("speed", "release", "tail", "cpu", "sizes", "streams", "overshoot", "worker", "closed")
ECHO = "aiokafka echo"


class Bench:
    """Each method in PARTS prints its figures and adds its targets."""

    def __init__(self, processes: Processes, with_peers: bool, scale: float, chart_file: Path | None) -> None:
        self.processes, self.targets = processes, Targets()
        self.with_peers, self.scale, self.chart_file = with_peers, scale, chart_file
        self.bare = processes.forwarder()
        self.rates: dict[str, float] = {}

    @cached_property
    def ours(self) -> tuple[Gateway, Gateway]:
        return self.processes.embedded(), self.processes.on_kafka()

    @cached_property
    def peers(self) -> list[Gateway]:
        return [start(self.processes) for start in (peers.portkey, peers.inferrail, peers.litellm) if self.with_peers]

    async def speed(self) -> None:
        gateways, seconds = [self.bare, *self.ours, *self.peers], 3 * self.scale
        turns = {each.name: measures.latency(each, seconds) for each in gateways}
        turns[ECHO] = await measures.echo(self.processes, seconds)
        for _ in range(5):  # the broker's and Node's compilers need this
            for name in (ECHO, self.ours[1].name, *(each.name for each in self.peers[:1])):
                await turns[name]()
        times = await measures.in_turns(turns)
        rates = await self._rates(*gateways)
        rows = [
            (name, f"{time:.2f} ms", f"{rates[name]:,.0f}" if name in rates else "") for name, time in times.items()
        ]
        table("Speed", ["", "median at 1 connection", "calls a second at 32"], rows)
        if self.chart_file:
            panels = {"Calls a second at 32 connections": (rates, ",.0f"), "Median ms at 1 connection": (times, ".2f")}
            self.chart_file.write_text(chart(panels))

        bare, embedded, kafka = (each.name for each in gateways[:3])
        for ours, figures, other, test, limit in (
            (embedded, times, bare, "at most", 3),
            (embedded, times, "Portkey", "below", 1),
            (embedded, rates, bare, "at least", 0.35),
            (embedded, rates, "Portkey", "at least", 2),
            (embedded, rates, "Inferrail", "at least", 15),
            (kafka, times, ECHO, "at most", 2.5),
            (kafka, times, "Inferrail", "below", 1),
            (kafka, rates, "Portkey", "at least", 1),
            (kafka, rates, "Inferrail", "at least", 10),
        ):
            if other in figures:
                measure = f"{ours}: {'median' if figures is times else 'calls a second'} to {other}'s"
                self.targets.add(measure, figures[ours] / figures[other], test, limit)

    async def release(self) -> None:
        pairs, seconds = list(zip(self.ours, self.processes.released(), strict=True)), 3 * self.scale
        gateways = [each for pair in pairs for each in pair]
        for each in gateways * 3:  # the broker's compiler needs this
            await rate(each, seconds)
        columns = {
            "an agent's calls a second": {each.name: partial(rate, each, seconds, *AGENT) for each in gateways},
            "small calls a second": {each.name: partial(rate, each, seconds) for each in gateways},
            "a small call's median, ms": {each.name: measures.latency(each, seconds) for each in gateways},
        }
        figures = [await measures.in_turns(turns) for turns in columns.values()]
        rows = []
        for ours, released in pairs:
            rows += [(each.name, *(f"{column[each.name]:,.2f}" for column in figures)) for each in (ours, released)]
            rows.append(("ratio", *(f"{column[ours.name] / column[released.name]:.2f}" for column in figures)))
        table("Beside the release", ["", *columns], rows)

    async def tail(self) -> None:
        gateways, rows = [self.bare, *self.ours], []
        rates = await self._rates(*gateways)
        for each, (middle, high) in zip(gateways, await measures.tails(gateways, rates, 8 * self.scale), strict=True):
            rows.append((each.name, f"{rates[each.name] / 2:,.0f}", f"{middle:.2f} ms", f"{high:.2f} ms"))
            if each in self.ours:
                self.targets.add(f"{each.name}: 99th percentile to median, at half load", high / middle, "at most", 5)
        table("At half of top load", ["", "calls a second", "median", "99th percentile"], rows)

    async def cpu(self) -> None:
        spent = await measures.cpu_for_a_call(self.processes, self.ours[1], 15 * self.scale)
        rows = [(name, f"{microseconds:.0f} µs") for name, microseconds in spent.items()]
        table("On Kafka at 256 connections", ["process", "CPU for each call"], rows)

    async def sizes(self) -> None:
        gateways, columns = [self.bare, *self.ours], {}
        for what, body in ("a 400 KB prompt", measures.LARGE), ("a stream of 2,000 events", measures.STREAMED):
            turns = {each.name: measures.latency(each, self.scale, body) for each in gateways}
            times = columns[what] = await measures.in_turns(turns)
            for each in self.ours:
                ratio = times[each.name] / times[self.bare.name]
                self.targets.add(f"{each.name}: {what} to {self.bare.name}'s", ratio, "at most", 2)
        rows = [(each.name, *(f"{times[each.name]:.2f} ms" for times in columns.values())) for each in gateways]
        table("Large calls, median at 1 connection", ["", *columns], rows)

    async def streams(self) -> None:
        fresh = self.processes.embedded("fresh")  # one that has been under load has freed memory to use again
        kilobytes = await measures.stream_memory(self.processes, fresh)
        self.targets.add("memory for each of 2,000 open streams", kilobytes, "below", 100, " KB")

    async def overshoot(self) -> None:
        widths = 1, 8, 64
        rows = [
            (each.name, *await measures.overshoot(self.processes, each, widths))
            for each in (*self.ours, *self.peers[1:])
        ]
        title = "Calls of $0.0125 and 1 s that reach the provider on a $0.05 run (4 is exact)"
        table(title, ["", *(f"{width} in parallel" for width in widths)], rows)

    async def worker(self) -> None:
        bare = (await self._rates(self.bare))[self.bare.name]
        alone = await worker.top_rate(self.processes, int(200_000 * self.scale))
        table("One ledger worker alone, one organization", ["calls admitted and settled a second"], [[f"{alone:,.0f}"]])
        self.targets.add(f"a ledger worker: calls a second to {self.bare.name}'s", alone / bare, "at least", 1)

    async def closed(self) -> None:
        sizes = int(100_000 * self.scale), int(1_000_000 * self.scale)
        few, many = figures = await worker.with_closed_runs(self.processes, sizes, 2 * self.scale)
        rows = [(f"{size:,}", f"{mb:.0f} MB", f"{ms:.2f} ms") for size, (mb, ms) in zip(sizes, figures, strict=True)]
        table("A ledger worker with many closed runs", ["closed runs", "memory", "median admission"], rows)
        for column, what in enumerate(("memory", "latency")):
            measure = f"a ledger worker: {what} with {sizes[1]:,} closed runs to {sizes[0]:,}"
            self.targets.add(measure, many[column] / few[column], "at most", 1.3)

    async def _rates(self, *gateways: Gateway) -> dict[str, float]:
        missing = {each.name: partial(rate, each, 3 * self.scale) for each in gateways if each.name not in self.rates}
        self.rates |= await measures.in_turns(missing)
        return dict(self.rates)


@click.command(help=__doc__)
@click.argument("parts", type=click.Choice(PARTS), nargs=-1)
@click.option("--peers/--no-peers", "with_peers", default=True, help="Install and run the other gateways.")
@click.option("--scale", type=click.FloatRange(0.01, 10), default=1.0, help="Shorten or lengthen every measurement.")
@click.option("--chart", "chart_file", type=click.Path(path_type=Path), help="Write the speed chart to this SVG file.")
def main(parts: tuple[str, ...], with_peers: bool, scale: float, chart_file: Path | None) -> None:
    logging.basicConfig(level=logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-bench-")))
        bench = Bench(Processes(folder, stack), with_peers, scale, chart_file)
        for part in parts or PARTS:
            click.echo(f"Measuring: {part}", err=True)
            uvloop.run(getattr(bench, part)())
        bench.targets.show()
        click.echo(
            f"\n{bench.processes.check_receipts():,} calls were served by runbreaker, and each has its exact receipt."
        )


main()
