"""Webhooks, and the record of what was sent to them."""

from functools import partial
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, Field
from yarl import URL

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.cloudevents import event_id
from runbreaker.console.context import Session
from runbreaker.console.credentials import new_id
from runbreaker.console.errors import ConsoleError, invalid, not_found
from runbreaker.console.inputs import Data, Input, parse
from runbreaker.console.paging import Page, Paging, page_in_memory, viewed
from runbreaker.console.views import Removed, Time, View
from runbreaker.console.webhooks import signing, targets
from runbreaker.history import deliveries
from runbreaker.schemas.commands import AddWebhook, RemoveWebhook
from runbreaker.schemas.directory import WebhookEntry
from runbreaker.schemas.fields import TripType

MAX_WEBHOOKS: Final = 100


def _endpoint(text: str) -> str:
    try:
        url = URL(text)
        usable = url.scheme in ("http", "https") and url.host and url.port and text.isprintable() and " " not in text
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must be an http or https URL, such as https://example.com/hooks/runbreaker")
    if url.user or url.password:
        raise ValueError("must hold no user or password, since it is stored and shown; check the signature instead")
    return text


class NewWebhook(Input):
    url: Annotated[str, Field(max_length=2048), AfterValidator(_endpoint)]
    types: list[TripType] = Field(default=[], max_length=16, description="The events to send. Default: all.")


class Webhook(View):
    """No `types` means every type. A URL often holds a secret, so a Viewer sees only its host."""

    id: str
    url: str
    types: list[TripType]
    created_at: Time

    @classmethod
    def of(cls, webhook: WebhookEntry, *, whole_url: bool) -> "Webhook":
        url = webhook.url if whole_url else f"{URL(webhook.url).origin()}/…"
        return cls(id=webhook.id, url=url, types=webhook.types, created_at=webhook.created_at)


class CreatedWebhook(Webhook):
    secret: str


class Delivery(View):
    """One attempt to send one event. `status` is the endpoint's, if it answered."""

    event_id: str
    seq: int
    type: str
    attempt: int
    attempted_at: Time
    outcome: Literal["delivered", "retrying", "failed"]
    status: int | None
    error: str | None
    duration_ms: int
    next_attempt_at: Time | None


@action("viewer")
async def list_webhooks(session: Session, query: Data) -> Page[Webhook]:
    """List webhooks, oldest first."""
    view = partial(Webhook.of, whole_url=session.may("admin"))
    return page_in_memory(session.org.webhooks.values(), query, lambda each: (each.created_at, each.id), view)


@action("viewer")
async def get_webhook(session: Session, webhook_id: str) -> Webhook:
    """Read a webhook."""
    webhook = await session.find("webhook", session.org.webhooks, webhook_id)
    return Webhook.of(webhook, whole_url=session.may("admin"))


@action("admin")
async def add_webhook(session: Session, body: Data) -> CreatedWebhook:
    """Send the events from now on to a URL. The signing secret is shown only in this answer."""
    new, settings = parse(NewWebhook, body), session.context.settings
    if reason := await targets.host_refusal(URL(new.url).raw_host or "", allow_private=settings.webhook_allow_private):
        raise invalid("url", f"leads to {reason}")
    if len(session.org.webhooks) >= MAX_WEBHOOKS:
        raise ConsoleError(409, "conflict", f"An organization may have {MAX_WEBHOOKS} webhooks. Remove one first.")
    salt = signing.new_salt(settings)
    if salt is None or (secret := signing.secret_of(settings, salt)) is None:
        raise ConsoleError(409, "webhook_key_missing", signing.NO_KEY)
    webhook = WebhookEntry(session.org_id, new_id("wh"), new.url, salt, sorted(set(new.types)))
    await session.change(AddWebhook(org_id=session.org_id, actor=session.member.id, webhook=webhook))
    return CreatedWebhook(**dict(await get_webhook(session, webhook.id)), secret=secret)


@action("admin")
async def remove_webhook(session: Session, webhook_id: str) -> Removed:
    """Remove a webhook. Events that it has not yet had are dropped."""
    command = RemoveWebhook(org_id=session.org_id, actor=session.member.id, webhook_id=webhook_id)
    await session.change(command, malformed=not_found("webhook"))
    return Removed(removed=True)


@action("viewer")
async def list_deliveries(session: Session, webhook_id: str, query: Data) -> Page[Delivery]:
    """List the attempts to reach a webhook, newest first."""
    asked = parse(Paging, query)
    await get_webhook(session, webhook_id)
    page = await deliveries.list_deliveries(
        session.context.database, session.org_id, webhook_id, cursor=asked.cursor, limit=asked.limit
    )
    return viewed(page, _view)


def _view(delivery: deliveries.Delivery) -> Delivery:
    return Delivery(
        event_id=event_id(delivery.org_id, delivery.seq),
        seq=delivery.seq,
        type=delivery.type,
        attempt=delivery.attempt,
        attempted_at=delivery.attempted_at,
        outcome=delivery.outcome,
        status=delivery.status or None,
        error=delivery.error or None,
        duration_ms=delivery.duration_ms,
        next_attempt_at=delivery.next_attempt_at or None,
    )


ENDPOINTS: Final = (
    Endpoint("GET", "/webhooks", list_webhooks, query=Paging),
    Endpoint("POST", "/webhooks", add_webhook, body=NewWebhook, status=201),
    Endpoint("GET", "/webhooks/{webhook_id}", get_webhook),
    Endpoint("DELETE", "/webhooks/{webhook_id}", remove_webhook),
    Endpoint("GET", "/webhooks/{webhook_id}/deliveries", list_deliveries, query=Paging),
)
