"""Reads a page's request: its form, where that was sent from, and its cookies."""

import re
import time
from typing import Final
from urllib.parse import parse_qsl

from aiohttp import web
from multidict import MultiDict

from runbreaker.console.context import Context
from runbreaker.console.errors import ConsoleError
from runbreaker.console.pages.base import cookie
from runbreaker.console.pages.base.forms import Submission

MAX_FORM_FIELDS: Final = 100
SESSION_COOKIE: Final = "runbreaker_session"
OWN_ADDRESS: Final = re.compile(r"/(?!sign-)[a-z][a-z/-]*(\.csv)?(\?[!-~]*)?")


async def signed_in(context: Context, request: web.Request) -> cookie.SignedIn | None:
    text = read_cookie(request, SESSION_COOKIE)
    if cookie.names_unknown_member(text, context.directory):
        await context.refresh_directory()
    return cookie.verify(text, context, int(time.time()))


def read_cookie(request: web.Request, name: str) -> str:
    return request.cookies.get(f"__Host-{name}") or request.cookies.get(name, "")


def set_cookie(response: web.Response, name: str, value: str, *, seconds: int, secure: bool) -> None:
    """Lax, so that a link in an alert opens the run, and an identity provider can send the browser back."""
    name = f"__Host-{name}" if secure else name
    response.set_cookie(name, value, max_age=seconds, httponly=True, secure=secure, samesite="Lax")


def delete_cookie(request: web.Request, response: web.Response, name: str) -> None:
    for each in request.cookies.keys() & {name, f"__Host-{name}"}:
        response.del_cookie(each, secure=each != name)


async def read_form(request: web.Request) -> Submission:
    if request.method != "POST":
        return Submission(MultiDict(request.query))
    if _from_another_site(request):
        raise ConsoleError(403, "csrf", "Nothing was changed: that form was sent from another site.")
    try:
        fields = parse_qsl((await request.read()).decode(), keep_blank_values=True, max_num_fields=MAX_FORM_FIELDS)
        return Submission(MultiDict(fields), posted=True)
    except web.HTTPRequestEntityTooLarge:
        raise ConsoleError(413, "body_too_large", "Nothing was changed: that form is too large.") from None
    except ValueError:
        message = f"Nothing was changed: a form must be UTF-8, with at most {MAX_FORM_FIELDS} fields."
        raise ConsoleError(400, "invalid_body", message) from None


def _from_another_site(request: web.Request) -> bool:
    """By the browser's own word. This alone guards signing in and out, where no token is tied to one session."""
    if site := request.headers.get("Sec-Fetch-Site"):  # sent only over TLS and to localhost
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    hosts = (request.host, request.headers.get("X-Forwarded-Host"))
    return origin is not None and origin.partition("://")[2] not in hosts


def over_tls(request: web.Request) -> bool:
    """These headers need no trusted proxy: a false one only makes its sender's own cookie stricter."""
    headers = request.headers
    return request.secure or any(headers.get(name, "").startswith("https") for name in ("X-Forwarded-Proto", "Origin"))
