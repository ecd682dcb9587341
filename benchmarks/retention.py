"""The data directory of `runbreaker up` under steady load, with and without retention: python -m benchmarks.retention

Exits 1 if, with retention, the last third of the run needs over 1.15 times the disk that the middle third did, or if
Spend or `verify` is wrong afterwards.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from decimal import Decimal
from pathlib import Path

import click

from runbreaker.cli.display import print_table
from tests.support.deployment import PRICE_OF_M, http
from tests.support.embedded import Embedded
from tests.support.processes import RUNBREAKER, environment, eventually
from tests.support.standins.provider import StandIn, call_c

MOST = 1.15
CALLS_A_RUN = 50
COST = Decimal("0.0105")  # the stand-in's usage at PRICE_OF_M


def megabytes(folder: Path) -> float:
    """Parts come and go meanwhile. Hard links count once: a deletion links the files that it leaves as they were."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(parent, name).lstat()
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values()) / 1e6


class Loaded:
    def __init__(self, system: Embedded) -> None:
        self.system, self.calls = system, 0
        self.owner = {"Authorization": f"Bearer {system.owner_token}"}
        http.put(f"{system.console}/api/v1/prices/m", json=PRICE_OF_M, headers=self.owner).raise_for_status()
        self.key = http.post(f"{system.console}/api/v1/keys", json={"name": "load"}, headers=self.owner).json()[
            "secret"
        ]
        self.sizes: list[tuple[float, float]] = []

    def call(self) -> None:
        run_id, edge = f"run-{self.calls // CALLS_A_RUN}", self.system.edges[0]
        headers = {"Authorization": f"Bearer {self.key}", "x-recovea-run-id": run_id}
        http.post(f"{edge}/v1/chat/completions", json=call_c(), headers=headers).raise_for_status()
        self.calls += 1
        if not self.calls % CALLS_A_RUN:
            http.post(f"{edge}/runbreaker/v1/runs/{run_id}/finish", headers=headers).raise_for_status()

    def measure(self) -> None:
        """The write-ahead log is left out: it has a bound of its own."""
        data = self.system.data
        self.sizes.append(((data / "ledger.sqlite3").stat().st_size / 1e6, megabytes(data / "history")))

    def is_sound(self) -> bool:
        def spent() -> Decimal:
            return Decimal(http.get(f"{self.system.console}/api/v1/spend", headers=self.owner).json()["total_usd"])

        eventually(lambda: spent() == self.calls * COST)
        return (
            subprocess.run([RUNBREAKER, "verify"], env=environment(self.system.variables), check=False).returncode == 0
        )


@click.command(help=__doc__)
@click.option("--seconds", default=600, show_default=True, help="How long the load lasts.")
@click.option("--retention", default=40, show_default=True, help="The retention, in seconds.")
@click.option("--rate", default=100, show_default=True, help="Calls a second.")
def main(seconds: int, retention: int, rate: int) -> None:
    with ExitStack() as stack:
        provider, loads = StandIn().start(), {}
        stack.callback(provider.stop)
        for name, settings in ("kept", {}), ("retention", {"RUNBREAKER_RETENTION_DAYS": retention / 86_400}):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-retention-")))
            loads[name] = Loaded(stack.enter_context(Embedded(folder, provider.environment() | settings)))
        began, second = time.monotonic(), 0
        while time.monotonic() - began < seconds:  # a slow machine makes fewer calls, and does not take longer
            second += 1
            for load in loads.values():
                for _ in range(rate):
                    load.call()
                if not second % 5:
                    load.measure()
            time.sleep(max(began + second - time.monotonic(), 0))
        click.echo(f"{second * rate:,} calls each, of {seconds * rate:,} wanted", err=True)
        sound = all(load.is_sound() for load in loads.values())
    rows, ratio = [], 0.0
    for name, load in loads.items():
        third = len(load.sizes) // 3
        for place, part in enumerate(("ledger.sqlite3", "history")):
            middle, last = (max(size[place] for size in load.sizes[n * third : (n + 1) * third]) for n in (1, 2))
            rows.append([name, part, f"{middle:.1f}", f"{last:.1f}", f"{last / middle:.2f}"])
            ratio = max(ratio, last / middle if name == "retention" else 0)
    heads = ["", "peak MB", "middle third", "last third", "ratio"]
    print_table(heads, rows, right=heads[2:])
    sys.exit(ratio > MOST or not sound)


if __name__ == "__main__":
    main()
