"""Keys, with the caps on them and on the organization."""

from typing import Any, Final

from aiohttp import web

from runbreaker.console.actions import caps, keys, runs, tags
from runbreaker.console.context import MEMBER_TAG
from runbreaker.console.display import exact, plain
from runbreaker.console.errors import ConsoleError, invalid
from runbreaker.console.inputs import Form, parse, tag_pairs
from runbreaker.console.pages.base.forms import Submission
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.schemas.fields import MAX_TIME
from runbreaker.schemas.trips import format_time

_RUN_TERMS: Final = ("budget_usd", "ttl_seconds", "mode", "holds", "on_loop", "max_calls", "at_line")
_BLANK: Final = {
    **dict.fromkeys(("name", "tags", "require_run", "require_tags", "models", "expires_at"), ""),
    **{f"runs.{name}": "" for name in ("from", "header", *_RUN_TERMS)},
}


async def keys_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            created = await keys.create_key(visit.session, _body(visit.form, _BLANK))
    search = visit.query("search").strip().casefold()
    found = (
        key
        for key in visit.org.keys.values()
        if visit.session.sees_key(key.id) and search in f"{key.name} {key.id} {key.hint}".casefold()
    )
    page = await visit.page(found, lambda key: (bool(key.revoked_at) * MAX_TIME + key.created_at, key.id))
    # A new secret must be shown even if the ledger goes away now, so the caps' figures are optional.
    by_key: dict[str, list[caps.Cap]] = {}
    own_caps, away = [], False
    try:
        for cap in (await caps.caps_of(visit.session, page.data)).data:
            by_key.setdefault(cap.key_id or "", []).append(cap)
        if visit.member.role == "developer":
            own_caps = (await tags.list_value_caps(visit.session, MEMBER_TAG, visit.member.id)).data
    except ConsoleError:
        away = True
    return visit.render(
        "keys.html",
        keys=page.data,
        next_cursor=page.next_cursor,
        caps=by_key,
        own_caps=own_caps,
        away=away,
        created=created,
        lowered=created and _lowered(created),
        values=_BLANK,
        maker=visit.may(keys.create_key),
        editor=visit.may(keys.change_key),
    )


async def edit_page(visit: Visit) -> web.Response:
    key = await keys.unrevoked_key(visit.session, visit.query("id"))
    values = _texts(key)
    if visit.posted:
        with visit.form:
            change = _body(visit.form, values)
            await _warn(visit, parse(keys.KeyChange, change), key)
            saved = await keys.change_key(visit.session, key.id, change)
            return visit.done(
                "/keys", f"The key is saved. {_lowered(saved)}".strip() if change else "Nothing was changed."
            )
    return visit.render("key.html", key=key, values=values)


async def rotate_page(visit: Visit) -> web.Response:
    key, rotated = await keys.unrevoked_key(visit.session, visit.query("id")), None
    if visit.posted:
        with visit.form:
            rotated = await keys.rotate_key(
                visit.session, key.id, visit.form.given("grace_seconds"), visit.form["was.secret"]
            )
    values = {"secret": keys.secret_version(visit.session, key.id)}
    return visit.render("rotate.html", key=key, rotated=rotated, values=values)


async def revoke_page(visit: Visit) -> web.Response:
    key = await keys.get_key(visit.session, visit.query("id"))
    if key.revoked_at:
        return visit.done("/keys", "The key is revoked.")
    return await visit.confirm(
        lambda: keys.revoke_key(visit.session, key.id),
        question=f"Revoke the key {visit.key_name(key.id)}?",
        consequence="Every call made with it is refused from now on. This cannot be undone. Its receipts are kept.",
        verb="Revoke key",
        back="/keys",
        done="The key is revoked.",
    )


async def _warn(visit: Visit, new: keys.KeyChange, key: keys.Key) -> None:
    """Says once what saving would do that was perhaps not meant."""
    warnings = []
    if new.expires_at and new.expires_at <= visit.now:
        warnings.append("That expiry has passed, so the key's calls are refused at once.")
    if key.runs and new.runs and (new.runs.budget_usd != key.runs.budget_usd):
        live = await runs.run_rows(visit.session, {"key_id": key.id, "state": "open", "limit": 1})
        if live.data:
            warnings.append(
                "Some of its runs are open. They take a lower budget at their next call, and trip for good if they "
                "have spent that much. They do not take a higher one."
            )
    if warnings:
        visit.form.warn_once(str(len(warnings)), f"Nothing is saved yet. {' '.join(warnings)} Save again to go ahead.")


def _lowered(key: keys.Key) -> str:
    if key.runs is None or key.run_budget_usd is None or key.run_budget_usd >= (key.runs.budget_usd or 0):
        return ""
    return f"Its runs get only {exact(key.run_budget_usd)}, because of the self-declare threshold or a total cap."


def _texts(key: keys.Key) -> dict[str, str]:
    """A key as its form holds it."""
    texts = _BLANK | {
        "name": key.name,
        "tags": ", ".join(f"{name}={value}" for name, value in key.tags.items()),
        "require_run": "true" * key.require_run,
        "require_tags": ", ".join(key.require_tags),
        "models": ", ".join(key.models),
        "expires_at": format_time(key.expires_at).removesuffix("T00:00:00.000Z") if key.expires_at else "",
    }
    if key.runs:
        texts["runs.from"], _, texts["runs.header"] = key.runs.source.partition(":")
        texts |= {f"runs.{name}": str(getattr(key.runs, name) or "") for name in _RUN_TERMS}
        texts["runs.budget_usd"] = "" if key.runs.budget_usd is None else plain(key.runs.budget_usd)
    return texts


def _body(form: Submission, present: dict[str, str]) -> Form:
    """The fields that the form edits."""
    readers: dict[str, Any] = {
        "name": lambda: form["name"],
        "tags": lambda: tag_pairs(form["tags"], "tags"),
        "require_run": lambda: form["require_run"] or False,
        "require_tags": lambda: form.items("require_tags"),
        "models": lambda: form.items("models") or None,
        "expires_at": lambda: form["expires_at"] or None,
    }
    body = Form({name: read() for name, read in readers.items() if form.edited(name)})
    if any(form.edited(name) for name in present if name.startswith("runs.")):
        body["runs"] = _runs(form.over(present), had_source=bool(present["runs.from"]))
    return body


def _runs(values: Form, *, had_source: bool) -> dict[str, str] | None:
    terms = {name: values[f"runs.{name}"] for name in _RUN_TERMS if f"runs.{name}" in values}
    source, header = values.get("runs.from", ""), values.get("runs.header", "")
    if not source:
        if not had_source and (header or terms.keys() - {"holds", "at_line"}):  # those two always have a value
            raise invalid("runs.from", "must be chosen, or the terms below it have no effect")
        return None
    if source == "header" and not header:
        raise invalid("runs.header", "is required")
    return {"from": f"header:{header}" if source == "header" else source, **terms}


ROUTES = [
    PageRoute("/keys", keys_page, keys.create_key, developer=True, home="/keys"),
    PageRoute("/keys/edit", edit_page, keys.change_key, form_only=True, home="/keys"),
    PageRoute("/keys/rotate", rotate_page, keys.rotate_key, form_only=True, home="/keys"),
    PageRoute("/keys/revoke", revoke_page, keys.revoke_key, form_only=True, home="/keys"),
]
