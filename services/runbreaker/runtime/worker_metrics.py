"""One /metrics for all the processes of `edge --workers N`, whichever of them a scrape reaches."""

import asyncio
import os
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import closing, suppress
from operator import add
from pathlib import Path
from typing import Final

from msgspec import Struct
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from runbreaker.log import rpc

_ANSWER_SECONDS: Final = 2
_COMBINED_BY: Final[dict[str, Callable[[float, float], float]]] = {
    "runbreaker_edge_ready": min,
    "runbreaker_edge_log_silent_seconds": max,
    "process_start_time_seconds": max,
}


class _Save(Struct):
    pass


class WorkerMetrics:
    """A scrape has each worker save its figures in `folder`. A dead one's counts stay there, so no sum ever falls."""

    def __init__(self, folder: Path, render: Callable[[], bytes]) -> None:
        self._own = folder / f"{os.getpid()}-{secrets.token_hex(4)}"
        self._render = render
        self._server: rpc.Server[_Save] = rpc.Server(_Save, self._save)

    async def start(self) -> None:
        await self._server.start(self._own.with_suffix(".sock"))

    async def stop(self) -> None:
        await self._server.stop()

    async def scrape(self) -> bytes:
        folder, total = self._own.parent, _Total()
        live = await asyncio.gather(*map(_ask_to_save, folder.glob("*.sock")))
        for path in folder.glob("*.txt"):
            families = text_string_to_metric_families(path.read_text())
            total.add(each for each in families if path.stem in live or each.type != "gauge")
        return generate_latest(total)

    async def _save(self, _: _Save) -> AsyncGenerator[bytes, None]:
        self._own.write_bytes(self._render())
        self._own.replace(self._own.with_suffix(".txt"))
        yield b""


async def _ask_to_save(socket: Path) -> str | None:
    """The worker's name, if it answers."""
    with suppress(rpc.NoAnswerError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            with closing(await rpc.Client.connect(socket)) as client:
                await client.call(_Save())
                return socket.stem
    return None


class _Total(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric]) -> None:
        for family in families:
            total = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            samples = {(each.name, *each.labels.items()): each for each in total.samples}
            for sample in family.samples:
                if known := samples.get(series := (sample.name, *sample.labels.items())):
                    sample = sample._replace(value=_COMBINED_BY.get(family.name, add)(known.value, sample.value))
                samples[series] = sample
            total.samples = list(samples.values())

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
