"""The upstreams of a private edge, which serves one `exec`. A call may bring its own address and credentials."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from aiohttp import web
from genai_prices.data_snapshot import get_snapshot
from msgspec.structs import astuple, replace

from runbreaker.edge import refusals
from runbreaker.edge.settings import EdgeSettings, NamedUpstream
from runbreaker.edge.upstream.upstreams import Upstream, Upstreams
from runbreaker.metering.pricing.listing import provider_at
from runbreaker.metering.pricing.settings import PricedUpstream
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.providers.routes import PROVIDERS

# A receipt names one of these as its provider, which marks its cost as a list price that nobody was billed.
CLAUDE_SUBSCRIPTION: Final = "claude-subscription"
CHATGPT_SUBSCRIPTION: Final = "chatgpt-subscription"

_NO_BATCHES: Final = (
    "A batch would go on after this exec has ended, when nothing could charge it, so it was not sent. "
    "Submit it through `runbreaker up`, with RUNBREAKER_KEY set."
)


@dataclass(frozen=True, slots=True)
class _Addressed(Upstream):
    """Its base_url is the whole URL, as the command wrote it, since a signature may cover that."""

    def url_of(self, route: Route, query: str) -> str:
        return self.base_url


class _RelayedRoute(Route, frozen=True, kw_only=True):
    destination: _Addressed


class PrivateUpstreams(Upstreams):
    private = True

    def __init__(self, settings: EdgeSettings) -> None:
        super().__init__(settings.model_copy(update={"upstreams": _by_base_url(settings) | settings.upstreams}))
        lists = {provider.id: provider.id for provider in get_snapshot().providers if provider.id not in PROVIDERS}
        lists |= {CLAUDE_SUBSCRIPTION: "anthropic", CHATGPT_SUBSCRIPTION: "openai"}
        listed = {name: _priced_as(each) for name, each in lists.items()}
        self.priced = {**listed, **self.priced}
        self._relayed: dict[str, _RelayedRoute] = {}

    @contextmanager
    def relaying(self, route: Route, host: str, url: str, credentials: dict[str, str]) -> Iterator[str]:
        """Yields the name of an upstream that lasts for one call. So the credentials never leave this process but to
        go to `url`, and no caller can choose where they go."""
        name = secrets.token_hex(16)
        self._relayed[name] = _RelayedRoute(*astuple(route), destination=_Addressed(host, url, credentials))
        try:
            yield name
        finally:
            del self._relayed[name]

    def find(self, route: Route) -> Upstream:
        return route.destination if isinstance(route, _RelayedRoute) else super().find(route)

    def _route(self, request: web.BaseRequest) -> Route | None:
        name = request.path.removeprefix("/upstreams/").partition("/")[0]
        route = self._relayed.get(name) or super()._route(request)
        if route is None:
            return None
        if route.role == "submit":
            raise refusals.FORBIDDEN(problem=_NO_BATCHES)
        if not route.upstream and name not in self._relayed and self._kinds.get(route.provider.name) is route.provider:
            return replace(route, upstream=route.provider.name)  # an upstream with a provider's name takes its place
        return route


def _priced_as(price_list: str) -> PricedUpstream:
    """Mistral refuses a request with stream_options, and sends the usage unasked."""
    return PricedUpstream.model_validate({"price_list": price_list, "stream_usage": price_list != "mistral"})


def _by_base_url(settings: EdgeSettings) -> dict[str, NamedUpstream]:
    """A provider's base URL may lead to a service with prices of its own, such as OpenRouter, which needs a name."""
    named = {}
    for name, provider in PROVIDERS.items():
        service = {field: getattr(settings, f"{name}_{field}") for field in ("base_url", "api_key")}
        if provider_at(get_snapshot(), service["base_url"] or "") not in ("", provider.price_list):
            named[name] = NamedUpstream.model_validate({"kind": name, **service})
    return named
