"""Templates and static files, and the headers that every page is sent with."""

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Final

import jinja2
from aiohttp import web

from runbreaker.console import display
from runbreaker.console.links import url
from runbreaker.schemas.trips import format_time

HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
SECTIONS: Final = {
    "/runs": "Runs",
    "/spend": "Spend",
    "/keys": "Keys and caps",
    "/policy": "Run policy",
    "/webhooks": "Webhooks",
    "/members": "Members",
    "/changes": "Changes",
}
ASSETS: Final = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


def render(template: str, status: int = 200, /, **values: object) -> web.Response:
    text = _environment().get_template(template).render(values)
    if display.BIDI_CONTROL.search(text):  # not inside tags, since a form must send back the value that it was given
        text = re.sub(r">[^<]+", lambda found: display.escape_bidi(found[0]), text)
    return web.Response(status=status, body=text.encode(errors="replace"), content_type="text/html", charset="utf-8")


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


async def serve_asset(request: web.Request) -> web.Response:
    name = request.path.removeprefix("/static/")
    body, version = _asset(name)
    # During an upgrade an older console may be asked for a newer file; its answer must not be kept under that name.
    caching = "max-age=31536000, immutable" if request.query.get("v") == version else "no-store"
    return web.Response(body=body, content_type=ASSETS[name], headers=HEADERS | {"Cache-Control": caching})


@cache
def _asset(name: str) -> tuple[bytes, str]:
    body = files("runbreaker.console.pages").joinpath("static").joinpath(name).read_bytes()
    return body, hashlib.sha256(body).hexdigest()[:12]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("runbreaker.console.pages"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(sections=SECTIONS, url=url, asset=lambda name: url(f"/static/{name}", v=_asset(name)[1]))
    environment.filters.update(
        usd=display.usd,
        total=display.total,
        plain=display.plain,
        exact=display.exact,
        column=display.column,
        percent=display.percent,
        width=display.width,
        duration=display.duration,
        relative=display.relative,
        local=display.local,
        counted=display.count,
        number="{:,}".format,
        rfc3339=format_time,
    )
    return environment
