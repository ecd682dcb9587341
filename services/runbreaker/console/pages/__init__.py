"""The console's pages: rendered on the server, with forms that call the same actions as the API."""

from typing import Final

from aiohttp import web

from runbreaker.console.context import Context
from runbreaker.console.pages import (
    budgets,
    changes,
    corrections,
    keys,
    members,
    policy,
    run,
    runs,
    spend,
    webhooks,
    what_if,
)
from runbreaker.console.pages.rendering import ASSETS, redirect, serve_asset
from runbreaker.console.pages.serving import PageServer, answering

ROUTES: Final = (
    *runs.ROUTES,
    *run.ROUTES,
    *budgets.ROUTES,
    *corrections.ROUTES,
    *what_if.ROUTES,
    *spend.ROUTES,
    *keys.ROUTES,
    *policy.ROUTES,
    *webhooks.ROUTES,
    *members.ROUTES,
    *changes.ROUTES,
)


def mount(app: web.Application, context: Context) -> None:
    """Add the pages' routes. Call it last: it takes every path outside /api/ that is still free."""
    server, router = PageServer(context), app.router
    for route in ROUTES:
        router.add_get(route.path, server.page(route))
        if route.action:
            router.add_post(route.path, server.page(route))
    for name in ASSETS:
        router.add_get(f"/static/{name}", serve_asset)
    router.add_get("/", _home)
    router.add_get("/sign-in", answering(server.sign_in))
    router.add_post("/sign-in", answering(server.sign_in))
    router.add_post("/sign-out", answering(server.sign_out))
    for add in (router.add_get, router.add_post):
        add("/{path:(?!api/).*}", answering(server.not_found))


async def _home(request: web.Request) -> web.Response:
    return redirect("/runs")
