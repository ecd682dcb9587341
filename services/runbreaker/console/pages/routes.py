"""Every module's pages in one table."""

from typing import Final

from aiohttp import web

from runbreaker.console.auth.sso import CALLBACK
from runbreaker.console.context import Context
from runbreaker.console.pages import caps, changes, keys, members, policy, prices, spend, webhooks
from runbreaker.console.pages.base.rendering import ASSETS, redirect, serve_asset
from runbreaker.console.pages.base.serving import PageServer, answering
from runbreaker.console.pages.runs import budgets, corrections, listing, run, what_if
from runbreaker.console.pages.sign_in import SignIn

_SUBJECTS: Final = (listing, run, budgets, corrections, what_if, spend, keys, caps, policy, prices, webhooks, members)
ROUTES: Final = [route for each in (*_SUBJECTS, changes) for route in each.ROUTES]


def mount(app: web.Application, context: Context) -> None:
    """Add the pages' routes. Call it last: it takes every path outside /api/ that is still free."""
    server, sign_in, router = PageServer(context), SignIn(context), app.router
    for route in ROUTES:
        router.add_get(route.path, server.page(route))
        if route.action:
            router.add_post(route.path, server.page(route))
    for name in ASSETS:
        router.add_get(f"/static/{name}", serve_asset)
    router.add_get("/", _home)
    router.add_get("/sign-in", answering(sign_in.with_token))
    router.add_post("/sign-in", answering(sign_in.with_token))
    router.add_get("/sign-in/sso", answering(sign_in.to_provider))
    router.add_get(CALLBACK, answering(sign_in.from_provider))
    router.add_post("/sign-out", answering(sign_in.sign_out))
    for add in (router.add_get, router.add_post):
        add("/{path:(?!api/).*}", answering(server.not_found))


async def _home(request: web.Request) -> web.Response:
    return redirect("/runs")
