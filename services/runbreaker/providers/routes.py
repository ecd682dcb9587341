"""The routes that may reach a provider. Any other could spend unseen, and is never forwarded."""

import re
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from runbreaker.providers.api import Api
from runbreaker.providers.chat import CHAT
from runbreaker.providers.embeddings import EMBEDDINGS
from runbreaker.providers.gemini import GENERATE, STREAM_GENERATE
from runbreaker.providers.images import IMAGES
from runbreaker.providers.messages import MESSAGES
from runbreaker.providers.responses import COMPACT, RESPONSE_ID, RESPONSES

Provider = Literal["openai", "anthropic", "gemini"]


class Route(Struct, frozen=True):
    """Where a request goes. path follows the base URL as the provider's SDK takes it, and needs no escaping.

    upstream names a named upstream. api is None on a free route. model is set where the path names it, and
    response_id where the reply may tell what a background response cost.
    """

    provider: Provider
    path: str
    api: Api | None = None
    upstream: str = ""
    model: str = ""
    response_id: str = ""

    @property
    def metered(self) -> bool:
        return self.api is not None


_POSTS: Final = {
    "/v1/chat/completions": Route("openai", "/chat/completions", CHAT),
    "/v1/responses": Route("openai", "/responses", RESPONSES),
    "/v1/responses/compact": Route("openai", "/responses/compact", COMPACT),
    "/v1/responses/input_tokens": Route("openai", "/responses/input_tokens"),
    "/v1/embeddings": Route("openai", "/embeddings", EMBEDDINGS),
    "/v1/images/generations": Route("openai", "/images/generations", IMAGES),
    "/v1/messages": Route("anthropic", "/v1/messages", MESSAGES),
    "/v1/messages/count_tokens": Route("anthropic", "/v1/messages/count_tokens"),
}
_GEMINI_METHODS: Final = {"generateContent": GENERATE, "streamGenerateContent": STREAM_GENERATE, "countTokens": None}
# By method and what follows the id: does the reply carry the response itself?
_ON_A_RESPONSE: Final = {
    ("GET", ""): True,
    ("POST", "/cancel"): True,
    ("GET", "/input_items"): False,
    ("DELETE", ""): False,
}

# No segment starts with a dot, so none can climb out of its route at the provider.
_gemini_call: Final = re.compile(r"/v1(?:beta)?/models/(\w[\w.@-]{0,255}):(\w+)", re.ASCII).fullmatch
_models: Final = re.compile(r"/v1(beta)?/models(?:/\w[\w.:@-]{0,255}){0,3}", re.ASCII).fullmatch
_response: Final = re.compile(rf"/v1/responses/({RESPONSE_ID})(/cancel|/input_items|)", re.ASCII).fullmatch
_named: Final = re.compile(r"/upstreams/([^/]+)(/v1/.*)").fullmatch


def find_route(method: str, path: str, anthropic_version: bool = False, google_key: bool = False) -> Route | None:
    """The route for a decoded path with no query. The two flags choose the provider where several share the path."""
    if method == "POST" and (route := _POSTS.get(path)):
        return route
    if match := _named(path):
        route = find_route(method, match[2])
        return replace(route, upstream=match[1]) if route and route.provider == "openai" else None
    if match := _gemini_call(path):
        if method == "POST" and match[2] in _GEMINI_METHODS:
            return Route("gemini", path, _GEMINI_METHODS[match[2]], model=match[1])
        if match[2] in _GEMINI_METHODS:
            return None
    if method == "GET" and (match := _models(path)):
        if anthropic_version and not match[1]:
            return Route("anthropic", path)
        return Route("gemini", path) if google_key or match[1] else Route("openai", path.removeprefix("/v1"))
    if (match := _response(path)) and (carries := _ON_A_RESPONSE.get((method, match[2]))) is not None:
        return Route("openai", path.removeprefix("/v1"), response_id=match[1] if carries else "")
    return None
