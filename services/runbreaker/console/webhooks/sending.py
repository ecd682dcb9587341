"""Sends each webhook its events in order, at least once. Each has a task of its own, so none waits for another."""

import asyncio
import logging
import os
import random
import time
from datetime import UTC, datetime
from functools import partial
from typing import Final

import aiohttp
from standardwebhooks import Webhook

from runbreaker.console import metrics
from runbreaker.console.cloudevents import Event
from runbreaker.console.context import Context
from runbreaker.console.events import Events
from runbreaker.console.webhooks import signing, targets
from runbreaker.console.webhooks.journal import Journal
from runbreaker.history.deliveries import Delivery
from runbreaker.log.interface import EventFeed
from runbreaker.schemas.directory import WebhookEntry
from runbreaker.schemas.events import Receipt

ATTEMPT_SECONDS: Final = 15
MAX_PAUSE_SECONDS: Final = 600
GIVE_UP_SECONDS: Final = 24 * 3600
LEAST_ATTEMPTS: Final = 3
_SURVEY_SECONDS: Final = 0.25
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
        factory = partial(targets.guarded_socket, allow_private=context.settings.webhook_allow_private)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=factory),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=ATTEMPT_SECONDS),
        )
        self._surveying = asyncio.create_task(self._survey())

    async def stop(self) -> None:
        """Attempts under way get a moment to finish, so that a restart seldom repeats one."""
        for task in (self._surveying, *self._senders.values()):
            task.cancel()
        if self._attempts:
            await asyncio.wait(self._attempts, timeout=_STOP_SECONDS)
        for attempt in self._attempts:
            attempt.cancel()
        await self._client.close()
        await self._journal.stop()

    async def _survey(self) -> None:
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
            await asyncio.sleep(_SURVEY_SECONDS)

    async def _keep_serving(self, webhook: WebhookEntry) -> None:
        while True:
            try:
                await self._serve(webhook)
            except Exception:
                logger.exception("Webhook %s stopped on an error, and starts again in a minute", webhook.id)
                await asyncio.sleep(60)

    async def _serve(self, webhook: WebhookEntry) -> None:
        position, latest = await self._journal.resume(webhook)
        with self._events.reader(webhook.org_id, position) as reader:
            while True:
                for receipt in await reader.next():
                    if not webhook.types or receipt.event in webhook.types:
                        made = latest.attempt if latest and latest.seq == receipt.seq else 0
                        await self._deliver(webhook, receipt, made)

    async def _deliver(self, webhook: WebhookEntry, receipt: Receipt, made: int) -> None:
        while True:
            made += 1
            attempt = asyncio.create_task(self._attempt(webhook, receipt, made))
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
            delivery = await asyncio.shield(attempt)
            if delivery.outcome != "retrying":
                return
            with metrics.FAILING_WEBHOOKS.track_inprogress():
                await asyncio.sleep(delivery.next_attempt_at / 1000 - time.time())

    async def _attempt(self, webhook: WebhookEntry, receipt: Receipt, number: int) -> Delivery:
        began = time.time()
        status, error = await self._post(webhook, receipt)
        ended = time.time()
        delivery = Delivery(
            webhook.org_id,
            webhook.id,
            receipt.seq,
            number,
            receipt.event,
            int(began * 1000),
            "delivered",
            status,
            error,
        )
        delivery.duration_ms = max(0, int((ended - began) * 1000))
        if error:
            pause = pause_after(number, ended - receipt.recorded_at / 1000, status)
            delivery.outcome = "failed" if pause is None else "retrying"
            delivery.next_attempt_at = 0 if pause is None else int((ended + pause) * 1000)
            if number == 1 or pause is None:
                logger.warning("Webhook %s, event %d: %s (%s)", webhook.id, receipt.seq, error, delivery.outcome)
        metrics.DELIVERIES.labels(delivery.outcome).inc()
        await self._journal.add(delivery)
        return delivery

    async def _post(self, webhook: WebhookEntry, receipt: Receipt) -> tuple[int, str]:
        """The endpoint's status, or 0; and what went wrong, if anything. Its body is never read."""
        secret = signing.secret_of(self._context.settings, webhook.salt)
        if secret is None:
            return 0, signing.OTHER_KEY
        event, now = Event.of(receipt), datetime.now(UTC)
        body = event.model_dump_json().encode()
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "runbreaker",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(event.id, now, body),
        }
        try:
            async with self._client.post(webhook.url, data=body, headers=headers, allow_redirects=False) as response:
                status = response.status
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return 0, _describe(error)
        if 300 <= status < 400:
            return status, f"the endpoint answered {status}, and redirects are not followed"
        return status, "" if 200 <= status < 300 else f"the endpoint answered {status}"


def _describe(error: Exception) -> str:
    """Never quotes what the other side sent: members read this, and must not read a server through it."""
    match error:
        case TimeoutError():
            return f"no answer within {ATTEMPT_SECONDS} seconds"
        case aiohttp.ClientConnectorDNSError():
            return "the host name does not resolve"
        case aiohttp.ClientConnectorCertificateError():
            return "the endpoint's certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorError(os_error=PermissionError(strerror=reason)):
            return f"not sent: {reason}"
        case aiohttp.ClientConnectorError(errno=int(number)):
            return f"could not connect: {os.strerror(number).lower()}"
        case aiohttp.ClientConnectorError() | aiohttp.InvalidURL() | ValueError():
            return "could not connect"
    return "the connection broke, or the answer was not HTTP"
