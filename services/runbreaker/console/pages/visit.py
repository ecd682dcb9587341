"""One signed-in request for a page, and what a page can answer with."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final
from urllib.parse import quote, unquote

from aiohttp import web

from runbreaker.console.actions import Action
from runbreaker.console.context import Session
from runbreaker.console.pages.forms import Typed
from runbreaker.console.pages.rendering import redirect, render, url
from runbreaker.schemas.zones import zone

_NOTICE: Final = "runbreaker_notice"


class Visit:
    def __init__(self, request: web.Request, session: Session, csrf: str, form: Typed) -> None:
        self.request = request
        self.session = session
        self.csrf = csrf
        self.form = form
        self.posted = form.posted
        self.here = request.raw_path
        self.member = session.member
        self.org = session.org
        self.database = session.context.database
        self.zone = zone(self.org.entry.policy.timezone)
        self.now = time.time_ns() // 1_000_000
        self.edge_url = session.context.settings.edge_url or "http://127.0.0.1:8400"
        self.notice = unquote(request.cookies.get(_NOTICE, ""))

    def query(self, name: str, default: str = "") -> str:
        return self.request.query.get(name) or default

    def link(self, /, **changes: object) -> str:
        """This page's address with some of its query replaced."""
        return url(self.request.path, **{**self.request.query, **changes})

    def may(self, action: Action[..., Any]) -> bool:
        return self.session.may(action.role)

    def key_name(self, key_id: str) -> str:
        return key.name if (key := self.org.keys.get(key_id)) else key_id

    def actor_name(self, actor: str) -> str:
        if member := self.org.members.get(actor):
            return member.name
        return "The operator" if actor == "operator" else actor

    def render(self, template: str, /, **values: object) -> web.Response:
        status = self.form.error.status if self.form.error else 200
        response = render(template, status, visit=self, form=self.form, **values)
        if self.notice:
            response.del_cookie(_NOTICE, path=self.request.path)
        return response

    def done(self, location: str, notice: str) -> web.Response:
        """Go on to another page, which says once what was done. A reload then repeats nothing."""
        response = redirect(location)
        path = location.partition("?")[0]
        response.set_cookie(_NOTICE, quote(notice), path=path, max_age=30, httponly=True, samesite="Strict")
        return response

    async def confirm(
        self, act: Callable[[], Awaitable[object]], *, question: str, consequence: str, verb: str, back: str, done: str
    ) -> web.Response:
        """The page that asks before something that cannot be undone, and does it when posted."""
        if self.posted:
            with self.form:
                await act()
                return self.done(back, done)
        return self.render("confirm.html", question=question, consequence=consequence, verb=verb, back=back)


@dataclass(frozen=True)
class PageRoute:
    """A page. Its form posts to its own address and takes `action`; with `form_only`, so does seeing it at all."""

    path: str
    handler: Callable[[Visit], Awaitable[web.Response]]
    action: Action[..., Any] | None = None
    form_only: bool = False
