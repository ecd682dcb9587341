"""The forms of every kind of cap, and a tag's values by spend."""

from typing import Final, NamedTuple

from aiohttp import web

from runbreaker.console.actions import caps, keys, tags
from runbreaker.console.display import exact, plain
from runbreaker.console.errors import invalid
from runbreaker.console.inputs import Data, NewCap, parse
from runbreaker.console.links import url
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.schemas.directory import Cap

PAGE_SIZE: Final = 50


class Capped(NamedTuple):
    """What a cap is on: a key, a tag, one of its values, or else the organization."""

    key: str
    tag: str
    value: str

    @property
    def page(self) -> str:
        return url("/tag", name=self.tag) if self.tag else "/keys"

    def words(self, visit: Visit) -> str:
        if self.tag:
            return f"{self.tag}={visit.tag_value(self.tag, self.value)}" if self.value else f"each value of {self.tag}"
        return f"the key {visit.key_name(self.key)}" if self.key else "the organization"

    def cap(self, visit: Visit, window: str) -> Cap | None:
        holder = visit.org.keys[self.key] if self.key else visit.org.entry
        present = tags.set_on(visit.session, self.tag, self.value) if self.tag else holder.caps
        return next((cap for cap in present if cap.window == window), None)

    async def put(self, visit: Visit, window: str, body: Data) -> None:
        if self.tag:
            await tags.set_tag_cap(visit.session, self.tag, window, body, self.value)
        else:
            await caps.set_cap(visit.session, window, body, self.key)

    async def remove(self, visit: Visit, window: str) -> None:
        if self.tag:
            await tags.remove_tag_cap(visit.session, self.tag, window, self.value)
        else:
            await caps.remove_cap(visit.session, window, self.key)


async def cap_page(visit: Visit) -> web.Response:
    """Sets a new cap, or changes the one that the address names. With `on=tag`, the form asks which tag."""
    capped, form = await _capped(visit), visit.form
    cap, asks_tag = capped.cap(visit, visit.query("window")), visit.query("on") == "tag"
    if visit.posted:
        with form:
            if asks_tag:
                if not form["name"] or "=" in form["name"]:
                    raise invalid("name", "must be a tag's name alone, such as customer")
                capped = Capped("", form["name"], form["value"])
            await _save(visit, capped, cap)
            kept = " Runs that are open keep the budgets that they have." * (
                form["window"] == "total" and not capped.tag
            )
            return visit.done(capped.page, f"The cap is set.{kept if cap else ''}")
    windows = [(window, window.capitalize()) for window in caps.WINDOWS]
    overridden = tags.set_on(visit.session, capped.tag, "") if capped.value else []
    window = visit.query("window", overridden[0].window if overridden else "day")
    return visit.render(
        "cap.html", window=window, capped=capped, cap=cap, values=_texts(cap), asks_tag=asks_tag, windows=windows
    )


async def _save(visit: Visit, capped: Capped, edited: Cap | None) -> None:
    form = visit.form
    general = Capped("", capped.tag, "").cap(visit, form["window"]) if capped.value else None
    if general and general.armed and form["armed"] == "false" and not (edited and not edited.armed):
        lifted = f"the {general.window} cap of {exact(general.limit)}, so nothing refuses this value's calls"
        form.warn_once("shadow", f"Nothing is saved yet. A shadow takes the place of {lifted}. Save again to go ahead.")
    if edited:
        return await capped.put(visit, edited.window, form.over(_texts(edited)))
    window, body = form["window"], form.given("limit_usd", "armed", "mode")
    if "was.limit_usd" in form.values:
        form.warn_once("removed", "Someone removed this cap meanwhile. Save again to set it anew.")
    elif (present := capped.cap(visit, window)) and present != parse(NewCap, body).for_ledger(present.window):
        message = (
            f"There is a {window} cap of {exact(present.limit)} on {capped.words(visit)}. Save again to replace it."
        )
        form.warn_once(f"{window} {present.limit} {capped.tag} {capped.value}", message)
    return await capped.put(visit, window, body)


async def remove_cap_page(visit: Visit) -> web.Response:
    capped, window = await _capped(visit), visit.query("window")
    if capped.cap(visit, window) is None:
        return visit.done(capped.page, "That cap is no longer set.")
    consequence = "Calls that it keeps out go ahead at once."
    if capped.value and Capped("", capped.tag, "").cap(visit, window):
        consequence = f"The {window} cap on each value of {capped.tag} applies to it again."
    return await visit.confirm(
        lambda: capped.remove(visit, window),
        question=f"Remove the {window} cap of {capped.words(visit)}?",
        consequence=consequence,
        verb="Remove cap",
        back=capped.page,
        done="The cap is removed.",
    )


async def tag_page(visit: Visit) -> web.Response:
    name = visit.query("name")
    page = await tags.list_values(visit.session, name, {"cursor": visit.query("cursor"), "limit": PAGE_SIZE})
    by_value = visit.org.tag_caps.get(name, {})
    return visit.render("tag.html", name=name, page=page, by_value=by_value, editor=visit.may(tags.set_tag_cap))


async def _capped(visit: Visit) -> Capped:
    if key_id := visit.query("key"):
        return Capped((await keys.unrevoked_key(visit.session, key_id)).id, "", "")
    return Capped("", visit.query("tag"), visit.query("value"))


def _texts(cap: Cap | None) -> dict[str, str]:
    if cap is None:
        return {"limit_usd": "", "armed": "true", "mode": "line"}
    return {"limit_usd": plain(cap.limit), "armed": str(cap.armed).lower(), "mode": cap.mode}


ROUTES = [
    PageRoute("/caps", cap_page, caps.set_cap, form_only=True, home="/keys"),
    PageRoute("/caps/remove", remove_cap_page, caps.remove_cap, form_only=True, home="/keys"),
    PageRoute("/tag", tag_page, home="/keys"),
]
