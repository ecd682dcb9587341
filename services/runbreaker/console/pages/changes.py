"""Who changed what."""

import json
from typing import Final

from aiohttp import web

from runbreaker.console.pages.display import exact, plain
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.receipts import changes
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.money import parse_usd

PAGE_SIZE: Final = 50


async def changes_page(visit: Visit) -> web.Response:
    page = await changes(visit.database, visit.member.org_id, cursor=visit.query("cursor"), limit=PAGE_SIZE)
    rows = [(receipt, *_change(visit, receipt)) for receipt in page.data]
    return visit.render("changes.html", rows=rows, next_cursor=page.next_cursor)


def _change(visit: Visit, receipt: Receipt) -> tuple[str, dict[str, str]]:
    """What a member did, and the values that the sentence leaves out. A run's id, if there is one, follows it."""
    detail = dict(receipt.detail)
    name, role, window, scope = (detail.pop(field, "") for field in ("name", "role", "window", "scope"))
    detail.pop("member_id", "")
    cap = f"the {window} cap of " + (
        f"the key {visit.key_name(receipt.key_id)}" if scope == "key" else "the organization"
    )
    sentences = {
        "org_created": f"Created the organization {name}",
        "key_created": f"Created the key {name}",
        "key_revoked": f"Revoked the key {name}",
        "cap_set": f"Set {cap}",
        "cap_removed": f"Removed {cap}",
        "policy_set": "Changed the run policy",
        "price_set": f"Set the price of {receipt.model}",
        "price_removed": f"Removed the price of {receipt.model}",
        "member_added": f"Added {name} as {role.capitalize()}",
        "member_removed": f"Removed the {role.capitalize()} {name}",
        "webhook_added": "Added a webhook",
        "webhook_removed": "Removed a webhook",
        "approved": "Approved a budget for the run",
        "stopped": "Stopped the run",
        "corrected": f"Corrected an estimate by {exact(receipt.cost)}" + (" in the run" if receipt.run_id else ""),
    }
    values = {
        field: plain(parse_usd(text, decimals=9, most=2**63)) if field.endswith(("_usd", "_per_mtok")) else text
        for field, text in detail.items()
        if text
    }
    if rates := json.loads(values.get("fallback_price", "null")):
        del values["fallback_price"]
        values |= {
            f"fallback_price.{field}": plain(parse_usd(text, decimals=9, most=2**63)) for field, text in rates.items()
        }
    return sentences.get(receipt.kind, receipt.kind), values


ROUTES = [PageRoute("/changes", changes_page)]
