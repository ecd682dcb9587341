"""Writes webhooks' attempts and positions to the history, behind the sending and in batches.

An insert for each attempt would hold a burst of events to ClickHouse's pace. What a crash keeps from being written is
sent again, which receivers must expect anyway.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

from runbreaker.history import deliveries
from runbreaker.history.database import Database, HistoryUnavailableError
from runbreaker.history.deliveries import Delivery
from runbreaker.schemas.directory import WebhookEntry

T = TypeVar("T")

MAX_UNWRITTEN: Final = 10_000
_BATCH_SECONDS: Final = 0.25
_STOP_SECONDS: Final = 3.0


class Journal:
    """Every method waits out an outage of the history."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: list[Delivery] = []
        self._stopping = False
        self._writing = asyncio.create_task(self._keep_writing())

    async def resume(self, webhook: WebhookEntry) -> tuple[int, Delivery | None]:
        """The seq that the webhook is done with, and its latest attempt."""
        place = (self._database, webhook.org_id, webhook.id)
        position = await _patiently(partial(deliveries.webhook_position, *place))
        latest = await _patiently(partial(deliveries.list_deliveries, *place, limit=1))
        return max(position, webhook.after_seq), next(iter(latest.data), None)

    async def add(self, delivery: Delivery) -> None:
        while len(self._unwritten) >= MAX_UNWRITTEN:
            await asyncio.sleep(_BATCH_SECONDS)
        self._unwritten.append(delivery)

    async def stop(self) -> None:
        self._stopping = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._writing, _STOP_SECONDS)

    async def _keep_writing(self) -> None:
        while self._unwritten or not self._stopping:
            await asyncio.sleep(_BATCH_SECONDS)
            if batch := self._unwritten.copy():
                await _patiently(partial(self._write, batch))
                del self._unwritten[: len(batch)]

    async def _write(self, batch: list[Delivery]) -> None:
        await deliveries.record_deliveries(self._database, batch)
        done = {(each.org_id, each.webhook_id): each.seq for each in batch if each.outcome != "retrying"}
        for (org_id, webhook_id), seq in done.items():
            await deliveries.save_webhook_position(self._database, org_id, webhook_id, seq)


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await call()
        except HistoryUnavailableError:
            await asyncio.sleep(1)
