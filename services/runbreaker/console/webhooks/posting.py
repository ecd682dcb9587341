"""One attempt to reach a webhook: the body in its format, the signature, and what came of it."""

import json
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Final, NamedTuple

import aiohttp
from standardwebhooks import Webhook

from runbreaker.console.context import Context
from runbreaker.console.exports.cloudevents import Event
from runbreaker.console.webhooks import signing, slack, targets
from runbreaker.schemas.directory import WebhookEntry

ATTEMPT_SECONDS: Final = 15


class Attempt(NamedTuple):
    """`status` is the endpoint's, or 0. `error` is empty if the event was delivered. Times are Unix milliseconds."""

    status: int
    error: str
    attempted_at: int
    duration_ms: int
    retry_after: float = 0  # the seconds for which the endpoint asked to be left alone


class Poster:
    def __init__(self, context: Context) -> None:
        self._context = context
        factory = partial(targets.guarded_socket, allow_private=context.settings.webhook_allow_private)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=factory),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=ATTEMPT_SECONDS),
        )

    async def aclose(self) -> None:
        await self._client.close()

    async def post(self, webhook: WebhookEntry, event: Event) -> Attempt:
        attempted_at, began = int(time.time() * 1000), time.monotonic()
        status, error, retry_after = await self._post(webhook, event)
        return Attempt(status, error, attempted_at, int((time.monotonic() - began) * 1000), retry_after)

    async def _post(self, webhook: WebhookEntry, event: Event) -> tuple[int, str, float]:
        """The answer's body is never read."""
        secret = signing.secret_of(self._context.settings, webhook.salt)
        if secret is None:
            return 0, signing.OTHER_KEY, 0
        body, now = self._body(webhook, event).encode(), datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "runbreaker",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign(event.id, now, body),
        }
        try:
            async with self._client.post(webhook.url, data=body, headers=headers, allow_redirects=False) as response:
                status, retry_after = response.status, _seconds(response.headers.get("Retry-After", ""))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return 0, _describe(error), 0
        if 300 <= status < 400:
            return status, f"the endpoint answered {status}, and redirects are not followed", retry_after
        return status, "" if 200 <= status < 300 else f"the endpoint answered {status}", retry_after

    def _body(self, webhook: WebhookEntry, event: Event) -> str:
        if webhook.format == "cloudevents":
            return event.model_dump_json()
        org = self._context.directory.orgs[webhook.org_id]
        return json.dumps(slack.message(event, org, self._context.settings.console_url))


def _seconds(retry_after: str) -> float:
    """The header has seconds or a date."""
    with suppress(ValueError, OverflowError):
        return (
            int(retry_after) if retry_after.isdigit() else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return 0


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
