"""What stands before every page: signing in and out, the checks on a posted form, and the pages for errors."""

import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Final
from urllib.parse import parse_qsl

from aiohttp import web
from multidict import MultiDict

from runbreaker.console.context import Context, Session
from runbreaker.console.errors import ConsoleError, history_away, invalid
from runbreaker.console.pages import cookie
from runbreaker.console.pages.forms import Typed
from runbreaker.console.pages.rendering import HEADERS, redirect, render, url
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.database import HistoryUnavailableError
from runbreaker.history.paging import BadCursorError

MAX_FORM_FIELDS: Final = 100

Handler = Callable[[web.Request], Awaitable[web.Response]]

_log = logging.getLogger(__name__)
_HOME: Final = "/runs"
_OWN_ADDRESS: Final = re.compile(r"/(?!sign-)[a-z][a-z/-]*(\?[!-~]*)?")
_VISIT: Final = web.RequestKey("visit", Visit)
_ERRORS: Final = {
    400: ("That request cannot be read", ""),
    403: ("Not allowed", ""),
    404: ("Not found", "Check the address, and that you are signed in to the right organization."),
    500: ("Something went wrong", "The console's log has the cause."),
    503: ("Not available just now", ""),
}


class PageServer:
    def __init__(self, context: Context) -> None:
        self._context = context

    def page(self, route: PageRoute) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            visit = await self._admit(request)
            if visit is None:
                return redirect(url("/sign-in", next=request.raw_path))
            if route.action and (visit.posted or route.form_only):
                visit.session.require(route.action.role, route.action.developer)
            else:
                visit.session.require("viewer", route.developer)
            return await route.handler(visit)

        return answering(handle)

    async def sign_in(self, request: web.Request) -> web.Response:
        form = await _read_form(request)
        wanted = form["next"] if _OWN_ADDRESS.fullmatch(form["next"]) else _HOME
        if request.method != "POST":
            return render("sign_in.html", visit=None, form=form, next=wanted)
        with form:
            session = await self._context.sign_in(request, form["token"])
            response, secure = redirect(wanted), _over_tls(request)
            response.set_cookie(
                _cookie_name(secure),
                cookie.seal(session.member, form["token"], int(time.time())),
                max_age=cookie.LIFETIME_SECONDS,
                httponly=True,
                secure=secure,
                samesite="Lax",  # so that a link in an alert opens the run
            )
            return response
        assert form.error
        form.error.param = "token"
        response = render("sign_in.html", form.error.status, visit=None, form=form, next=wanted)
        response.headers.update(form.error.headers)
        return response

    async def sign_out(self, request: web.Request) -> web.Response:
        response = redirect("/sign-in")
        if await self._admit(request):
            for secure in (False, True):
                response.del_cookie(_cookie_name(secure), secure=secure)
        return response

    async def not_found(self, request: web.Request) -> web.Response:
        if request.method != "POST":
            await self._admit(request)
        raise ConsoleError(404, "not_found", "The console has no page at this address.")

    async def _admit(self, request: web.Request) -> Visit | None:
        form = await _read_form(request)
        sealed = request.cookies.get(_cookie_name(True)) or request.cookies.get(_cookie_name(False), "")
        if cookie.is_news(sealed, self._context.directory):
            await self._context.refresh_directory()
        member = cookie.unseal(sealed, self._context.directory, int(time.time()))
        if member is None:
            return None
        visit = request[_VISIT] = Visit(request, Session(self._context, member), cookie.csrf_token(sealed), form)
        if visit.posted and not hmac.compare_digest(form["csrf"].encode(), visit.csrf.encode()):
            raise ConsoleError(403, "csrf", "Nothing was changed: that form is from another sign-in. Open it again.")
        return visit


def answering(handler: Handler) -> Handler:
    """Turns whatever a handler raises into a page, and sets the headers that every page has."""

    async def handle(request: web.Request) -> web.Response:
        try:
            response = await handler(request)
        except ConsoleError as error:
            response = _error_page(request, error)
        except HistoryUnavailableError:
            response = _error_page(request, history_away())
        except BadCursorError:
            response = _error_page(request, invalid("cursor", "in this address does not belong to this list"))
        except Exception:
            _log.exception("%s %r failed", request.method, request.path)
            response = _error_page(request, ConsoleError(500, "internal", "This page could not be made."))
        response.headers.update(HEADERS)
        return response

    return handle


def _error_page(request: web.Request, error: ConsoleError) -> web.Response:
    heading, advice = _ERRORS.get(error.status, _ERRORS[400])
    told = Typed(MultiDict())
    told.error = error
    retry = request.raw_path if error.status >= 500 and _OWN_ADDRESS.fullmatch(request.raw_path) else ""
    values = {"status": error.status, "heading": heading, "message": told.message(), "advice": advice, "retry": retry}
    response = render("error.html", error.status, visit=request.get(_VISIT), form=None, **values)
    response.headers.update(error.headers)
    return response


async def _read_form(request: web.Request) -> Typed:
    if request.method != "POST":
        return Typed(MultiDict(request.query))
    if _from_another_site(request):
        raise ConsoleError(403, "csrf", "Nothing was changed: that form was sent from another site.")
    try:
        fields = parse_qsl((await request.read()).decode(), keep_blank_values=True, max_num_fields=MAX_FORM_FIELDS)
        return Typed(MultiDict(fields), posted=True)
    except web.HTTPRequestEntityTooLarge:
        raise ConsoleError(413, "body_too_large", "Nothing was changed: that form is too large.") from None
    except ValueError:
        message = f"Nothing was changed: a form must be UTF-8, with at most {MAX_FORM_FIELDS} fields."
        raise ConsoleError(400, "invalid_body", message) from None


def _from_another_site(request: web.Request) -> bool:
    """By the browser's own word. This alone guards the sign-in form, which has no session to tie a token to."""
    if site := request.headers.get("Sec-Fetch-Site"):  # sent only over TLS and to localhost
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    hosts = (request.host, request.headers.get("X-Forwarded-Host"))
    return origin is not None and origin.partition("://")[2] not in hosts


def _over_tls(request: web.Request) -> bool:
    """These headers need no trusted proxy: a false one only makes its sender's own cookie stricter."""
    headers = request.headers
    return request.secure or any(headers.get(name, "").startswith("https") for name in ("X-Forwarded-Proto", "Origin"))


def _cookie_name(secure: bool) -> str:
    return "__Host-runbreaker_session" if secure else "runbreaker_session"
