"""The console's pages: rendered on the server, with forms that call the same actions as the API."""

from aiohttp import web


def mount(app: web.Application, context: object) -> None:
    """Add the pages' routes: everything outside /api/ and the probes."""
