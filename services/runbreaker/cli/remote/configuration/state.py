"""A configuration in the shapes of the API's bodies, so that the file's and the console's can be compared."""

import json
from dataclasses import dataclass, field
from typing import Any, Final

from yarl import URL

from runbreaker.cli.remote.api import Api

Body = dict[str, Any]
Caps = dict[str, Body]  # by window

KEY_FIELDS: Final = ("name", "tags", "require_run", "require_tags", "models", "expires_at", "runs")


@dataclass
class Key:
    id: str
    body: Body
    caps: Caps


@dataclass
class Webhook:
    id: str
    body: Body


@dataclass
class State:
    """`tags` is by name and value, where the empty value has the caps of each."""

    policy: Body
    prices: dict[str, Body]
    caps: Caps
    tags: dict[tuple[str, str], Caps] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)
    webhooks: list[Webhook] = field(default_factory=list)


def fetch(api: Api) -> State:
    """Without revoked keys, and without those that Developers made for themselves."""
    caps: dict[str | None, Caps] = {}
    for cap in api.call("GET", "/caps")["data"]:
        caps.setdefault(cap["key_id"], {})[cap["window"]] = _cap(cap)
    prices = {price.pop("model"): price for price in api.rows("/prices")}
    state = State(api.call("GET", "/policy"), prices, caps.get(None, {}))
    for cap in api.rows("/tags"):
        state.tags.setdefault((cap["tag"], cap["value"] or ""), {})[cap["window"]] = _cap(cap)
    for key in api.rows("/keys"):
        if not key["revoked_at"] and not key["member_id"]:
            state.keys.append(Key(key["id"], key_body(key), caps.get(key["id"], {})))
    for webhook in api.rows("/webhooks"):
        state.webhooks.append(Webhook(webhook["id"], {name: webhook[name] for name in ("url", "types", "format")}))
    # By content, since ids and ages differ between two organizations that have the same settings.
    state.keys.sort(key=lambda key: (key.body["name"], json.dumps([key.body, key.caps]), key.id))
    state.webhooks.sort(key=lambda webhook: (json.dumps(webhook.body), webhook.id))
    return state


def key_body(key: Body) -> Body:
    """A key's settings as a request gives them. Its view shows no models for all, where a request has null."""
    return {name: key[name] for name in KEY_FIELDS} | {"models": key["models"] or None}


def concealed(url: str) -> str:
    """A webhook's URL as a Viewer sees it."""
    return f"{URL(url).origin()}/…"


def _cap(cap: Body) -> Body:
    return {name: cap[name] for name in ("limit_usd", "armed", "mode")}
