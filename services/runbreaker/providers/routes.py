"""The list of providers, and so of the routes that may reach one. Any other could spend unseen, and is never sent."""

import re
from collections.abc import Callable
from typing import Final

from runbreaker.providers.provider import Route
from runbreaker.providers.records.anthropic import ANTHROPIC
from runbreaker.providers.records.gemini import GEMINI
from runbreaker.providers.records.openai import OPENAI

PROVIDERS: Final = {provider.name: provider for provider in (OPENAI, ANTHROPIC, GEMINI)}

_named: Final = re.compile(r"/upstreams/([^/]+)(/.*)").fullmatch


def find_route(method: str, path: str, has: Callable[[str], bool] = lambda sign: False) -> Route | None:
    """The route for a decoded path with no query. `has` says whether the request has this header or parameter."""
    if match := _named(path):
        return OPENAI.route(method, match[2], match[1])
    routes = (route for provider in PROVIDERS.values() if (route := provider.route(method, path)))
    first = next(routes, None)
    if method == "POST":  # providers share only paths that read
        return first
    return next((route for route in routes if any(map(has, route.provider.signs))), first)
