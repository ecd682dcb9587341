"""Sends each webhook its events in order, at least once. Each has a task of its own, so none waits for another."""

import asyncio
import logging
import random
import time
from typing import Final

from runbreaker.console import metrics
from runbreaker.console.context import Context
from runbreaker.console.events import Events
from runbreaker.console.exports.cloudevents import Event
from runbreaker.console.webhooks.journal import Journal
from runbreaker.console.webhooks.posting import Poster
from runbreaker.history.queries.deliveries import Delivery
from runbreaker.log.interface import EventFeed
from runbreaker.schemas.directory import WebhookEntry
from runbreaker.schemas.events import Receipt

MAX_PAUSE_SECONDS: Final = 600
MAX_RETRY_AFTER_SECONDS: Final = 3600
GIVE_UP_SECONDS: Final = 24 * 3600
LEAST_ATTEMPTS: Final = 3
_RECHECK_SECONDS: Final = 1.0
_SUPERVISE_SECONDS: Final = 0.25
_STOP_SECONDS: Final = 3.0

logger = logging.getLogger(__name__)


def pause_after(attempt: int, age_seconds: float, status: int) -> float | None:
    """Seconds until a failed attempt is repeated, or None to give the event up.

    The limit is on the event's age, so that a dead endpoint's backlog is a day long, not a day for each event.
    """
    if status == 410 or (attempt >= LEAST_ATTEMPTS and age_seconds > GIVE_UP_SECONDS):
        return None
    return min(2.0 ** min(attempt - 1, 16), MAX_PAUSE_SECONDS) * random.uniform(0.8, 1)


class Dispatcher:
    """Serves the webhooks of the organizations whose events this console is fed."""

    def __init__(self, context: Context, feed: EventFeed, events: Events) -> None:
        self._context = context
        self._feed = feed
        self._events = events
        self._journal = Journal(context.database)
        self._senders: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._attempts: set[asyncio.Task[Delivery]] = set()
        self._poster = Poster(context)
        self._supervising = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        """Attempts under way get a moment to finish, so that a restart seldom repeats one."""
        for task in (self._supervising, *self._senders.values()):
            task.cancel()
        if self._attempts:
            await asyncio.wait(self._attempts, timeout=_STOP_SECONDS)
        for attempt in self._attempts:
            attempt.cancel()
        await self._poster.aclose()
        await self._journal.stop()

    async def _supervise(self) -> None:
        while True:
            ours = {
                (org_id, webhook.id): webhook
                for org_id, org in self._context.directory.orgs.items()
                if org.webhooks and self._feed.owns(org_id)
                for webhook in org.webhooks.values()
            }
            for place in self._senders.keys() - ours.keys():
                self._senders.pop(place).cancel()
            for place in ours.keys() - self._senders.keys():
                self._senders[place] = asyncio.create_task(self._keep_serving(ours[place]))
            await asyncio.sleep(_SUPERVISE_SECONDS)

    async def _keep_serving(self, webhook: WebhookEntry) -> None:
        while True:
            try:
                await self._serve(webhook)
            except Exception:
                logger.exception("Webhook %s stopped on an error, and starts again in a minute", webhook.id)
                await asyncio.sleep(60)

    async def _serve(self, webhook: WebhookEntry) -> None:
        position = await self._journal.position(webhook)
        latest = await self._journal.latest(webhook)
        with self._events.reader(webhook.org_id, position) as reader:
            while True:
                for receipt in await reader.next():
                    if not webhook.types or receipt.event in webhook.types:
                        made = latest.attempt if latest and latest.seq == receipt.seq else 0
                        await self._deliver(webhook, receipt, made)

    async def _deliver(self, webhook: WebhookEntry, receipt: Receipt, made: int) -> None:
        org = self._context.directory.orgs[webhook.org_id]
        while True:
            while org.is_paused(org.webhooks.get(webhook.id, webhook)):
                await asyncio.sleep(_SUPERVISE_SECONDS)
            attempt = asyncio.create_task(self._attempt(webhook, receipt, made + 1))
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
            delivery = await asyncio.shield(attempt)
            if delivery.outcome == "retrying":
                with metrics.FAILING_WEBHOOKS.track_inprogress():
                    delivery = await self._pause(webhook, delivery)
            if delivery.outcome != "retrying":
                return
            made = delivery.attempt

    async def _pause(self, webhook: WebhookEntry, delivery: Delivery) -> Delivery:
        """Wait for the next attempt's time. A member may bring that forward on any console."""
        while delivery.outcome == "retrying" and (left := delivery.next_attempt_at / 1000 - time.time()) > 0:
            await asyncio.sleep(min(left, _RECHECK_SECONDS))
            latest = await self._journal.latest(webhook)
            if latest and latest.seq == delivery.seq and latest.attempt >= delivery.attempt:
                delivery = latest
        return delivery

    async def _attempt(self, webhook: WebhookEntry, receipt: Receipt, number: int) -> Delivery:
        delivery = await attempt_delivery(self._poster, webhook, receipt, number)
        await self._journal.add(delivery)
        return delivery


async def attempt_delivery(poster: Poster, webhook: WebhookEntry, receipt: Receipt, number: int) -> Delivery:
    attempt = await poster.post(webhook, Event.of(receipt))
    status, error = attempt.status, attempt.error
    result = {name: value for name, value in attempt._asdict().items() if name != "retry_after"}
    delivery = Delivery(webhook.org_id, webhook.id, receipt.seq, number, receipt.event, outcome="delivered", **result)
    if error:
        ended = time.time()
        pause = pause_after(number, ended - receipt.recorded_at / 1000, status)
        if status == 400 and webhook.format == "slack":  # Slack refuses this message itself, and always will
            pause = None
        elif pause is not None:
            pause = max(pause, min(attempt.retry_after, MAX_RETRY_AFTER_SECONDS))
        delivery.outcome = "failed" if pause is None else "retrying"
        delivery.next_attempt_at = 0 if pause is None else int((ended + pause) * 1000)
        if number == 1 or pause is None:
            logger.warning("Webhook %s, event %d: %s (%s)", webhook.id, receipt.seq, error, delivery.outcome)
    metrics.DELIVERIES.labels(delivery.outcome).inc()
    return delivery
