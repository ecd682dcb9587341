"""Writes webhooks' attempts and positions to the history, behind the sending and in batches.

An insert for each attempt would hold a burst of events to ClickHouse's pace. What a crash keeps from being written is
sent again, which receivers must expect anyway.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

from runbreaker.history.clickhouse.database import Database, HistoryUnavailableError
from runbreaker.history.queries import deliveries
from runbreaker.history.queries.deliveries import Delivery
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

    async def position(self, webhook: WebhookEntry) -> int:
        return await _patiently(partial(position_of, self._database, webhook))

    async def latest(self, webhook: WebhookEntry) -> Delivery | None:
        return await _patiently(partial(latest_attempt, self._database, webhook))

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
                await _patiently(partial(write, self._database, batch))
                del self._unwritten[: len(batch)]


async def position_of(database: Database, webhook: WebhookEntry) -> int:
    """The seq that the webhook is done with."""
    return max(await deliveries.webhook_position(database, webhook.org_id, webhook.id), webhook.after_seq)


async def latest_attempt(database: Database, webhook: WebhookEntry) -> Delivery | None:
    return next(iter((await deliveries.list_deliveries(database, webhook.org_id, webhook.id, limit=1)).data), None)


async def write(database: Database, batch: list[Delivery]) -> None:
    await deliveries.record_deliveries(database, batch)
    done = {(each.org_id, each.webhook_id): each.seq for each in batch if each.outcome != "retrying"}
    for (org_id, webhook_id), seq in done.items():
        await deliveries.save_webhook_position(database, org_id, webhook_id, seq)


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await call()
        except HistoryUnavailableError:
            await asyncio.sleep(1)
