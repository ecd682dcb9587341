"""Webhooks, and what was sent to each."""

from contextlib import suppress
from typing import Final, get_args

from aiohttp import web

from runbreaker.console.actions import webhooks
from runbreaker.console.errors import ConsoleError
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.schemas.fields import TripType

PAGE_SIZE: Final = 50


async def webhooks_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            body = visit.form.given("url")
            body["types"] = visit.form.values.getall("types", [])
            created = await webhooks.add_webhook(visit.session, body)
    listed = (await webhooks.list_webhooks(visit.session, {"limit": webhooks.MAX_WEBHOOKS})).data
    latest: dict[str, list[webhooks.Delivery]] = {}
    with suppress(ConsoleError):  # a new secret must be shown even if the history is away
        for webhook in listed:
            latest[webhook.id] = (await webhooks.list_deliveries(visit.session, webhook.id, {"limit": 1})).data
    return visit.render(
        "webhooks.html",
        webhooks=listed,
        latest=latest,
        created=created,
        types=get_args(TripType),
        editor=visit.may(webhooks.add_webhook),
    )


async def webhook_page(visit: Visit) -> web.Response:
    webhook = await webhooks.get_webhook(visit.session, visit.query("id"))
    page = await webhooks.list_deliveries(
        visit.session, webhook.id, {"cursor": visit.query("cursor"), "limit": PAGE_SIZE}
    )
    return visit.render("webhook.html", webhook=webhook, page=page, editor=visit.may(webhooks.remove_webhook))


async def remove_page(visit: Visit) -> web.Response:
    webhook = await webhooks.get_webhook(visit.session, visit.query("id"))
    return await visit.confirm(
        lambda: webhooks.remove_webhook(visit.session, webhook.id),
        question="Remove this webhook?",
        consequence=f"Nothing more is sent to {webhook.url}, not even the events that it has yet to receive.",
        verb="Remove webhook",
        back="/webhooks",
        done="The webhook is removed.",
    )


ROUTES = [
    PageRoute("/webhooks", webhooks_page, webhooks.add_webhook),
    PageRoute("/webhook", webhook_page),
    PageRoute("/webhooks/remove", remove_page, webhooks.remove_webhook, form_only=True),
]
