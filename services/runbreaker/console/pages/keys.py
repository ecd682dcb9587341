"""Keys and caps."""

from aiohttp import web

from runbreaker.console.actions import caps, keys
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import tag_pairs
from runbreaker.console.pages.visit import PageRoute, Visit


async def keys_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            body = visit.form.given("name", "require_run")
            body["tags"] = tag_pairs(visit.form["tags"], "tags")
            created = await keys.create_key(visit.session, body)
    # A new secret must be shown even if the ledger goes away now, so the caps' figures are optional.
    by_key: dict[str, list[caps.Cap]] = {}
    away = False
    try:
        for cap in (await caps.all_caps(visit.session)).data:
            by_key.setdefault(cap.key_id or "", []).append(cap)
    except ConsoleError:
        away = True
    listed = sorted(visit.org.keys.values(), key=lambda key: (bool(key.revoked_at), key.created_at))
    editor = visit.may(keys.create_key)
    return visit.render("keys.html", keys=listed, caps=by_key, away=away, created=created, editor=editor)


async def revoke_page(visit: Visit) -> web.Response:
    key = await keys.get_key(visit.session, visit.query("id"))
    return await visit.confirm(
        lambda: keys.revoke_key(visit.session, key.id),
        question=f"Revoke the key {key.name}?",
        consequence="Every call made with it is refused from now on. This cannot be undone. Its receipts are kept.",
        verb="Revoke key",
        back="/keys",
        done="The key is revoked.",
    )


async def cap_page(visit: Visit) -> web.Response:
    """Sets a new cap, or changes the one that the address names."""
    key_id = visit.query("key")
    owner = await _owner(visit, key_id)
    if visit.posted:
        with visit.form:
            body = visit.form.given("limit_usd", "armed", "mode")
            await caps.set_cap(visit.session, visit.form["window"], body, key_id)
            return visit.done("/keys", "The cap is set.")
    present = {cap.window: cap for cap in (visit.org.keys[key_id] if key_id else visit.org.entry).caps}
    cap = next((cap for window, cap in present.items() if window == visit.query("window")), None)
    windows = [(window, window.capitalize() + (" (replaces its cap)" * (window in present))) for window in caps.WINDOWS]
    return visit.render("cap.html", owner=owner, key_id=key_id, cap=cap, windows=windows)


async def remove_cap_page(visit: Visit) -> web.Response:
    key_id = visit.query("key")
    cap = await caps.get_cap(visit.session, visit.query("window"), key_id)
    return await visit.confirm(
        lambda: caps.remove_cap(visit.session, cap.window, key_id),
        question=f"Remove the {cap.window} cap of {await _owner(visit, key_id)}?",
        consequence="Calls that it keeps out go ahead at once.",
        verb="Remove cap",
        back="/keys",
        done="The cap is removed.",
    )


async def _owner(visit: Visit, key_id: str) -> str:
    return f"the key {(await keys.get_key(visit.session, key_id)).name}" if key_id else "the organization"


ROUTES = [
    PageRoute("/keys", keys_page, keys.create_key),
    PageRoute("/keys/revoke", revoke_page, keys.revoke_key, form_only=True),
    PageRoute("/caps", cap_page, caps.set_cap, form_only=True),
    PageRoute("/caps/remove", remove_cap_page, caps.remove_cap, form_only=True),
]
