"""The record that describes a provider: its address, how the edge proves itself there, its prices and its routes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Final, Literal
from urllib.parse import quote

from msgspec import Meta, Struct

from runbreaker.metering.apis.api import Api

if TYPE_CHECKING:
    from runbreaker.metering.meters.meter import Meter

# The headers that prove who sends this method, URL and body. It may block.
Sign = Callable[[str, str, bytes], dict[str, str]]

SIGN_IN_SECONDS: Final = 10

# No segment starts with a dot, so none can climb out of its route at the provider.
_ID: Final = r"\w[\w-]{0,255}"
_PARTS: Final = {
    "id": _ID,
    "model": r"\w[\w.@-]{0,255}",
    # Gemini names a method after a colon, and a method is no model to be read.
    "name": r"(?![^/]*:(?:generateContent|streamGenerateContent|countTokens)$)"
    r"\w[\w.:@-]{0,255}(?:/\w[\w.:@-]{0,255}){0,2}",
}


StoredId = Annotated[str, Meta(pattern=rf"(?a)\A{_ID}\Z")]
# What a route does with a file or a batch.
Role = Literal["", "upload", "submit", "list", "show", "download", "delete"]


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One method and path that a provider serves. A word in braces stands for a part of the path that varies.

    api is None if it is free. framing is the meter for its stream when that is not Server-Sent Events. settles says
    that the reply may tell what the background response {id} cost.
    """

    method: str
    path: str
    api: Api | None = None
    framing: "type[Meter] | None" = None
    settles: bool = False
    role: Role = ""


class Route(Struct, frozen=True):
    """Where one request goes. path follows the base URL as the provider's SDK takes it, and needs no escaping.

    upstream names a named upstream. api is None on a free route. model is set where the path names it, and
    response_id where the reply may tell what a background response cost. region is the one that the path names, and
    tier the one that a header asks for. stored_id is the file or batch that the path names.
    """

    provider: "Provider"
    path: str
    api: Api | None = None
    upstream: str = ""
    model: str = ""
    response_id: str = ""
    framing: "type[Meter] | None" = None
    region: str = ""
    role: Role = ""
    stored_id: str = ""
    tier: str = ""

    @property
    def metered(self) -> bool:
        return self.api is not None


@dataclass(frozen=True, slots=True)
class Cloud:
    """Both functions take a region. sign_in finds the machine's own credentials, for an upstream that has no key."""

    sign_in: Callable[[str], Sign]
    address: Callable[[str], str] | None = None
    needs_region: bool = False


@dataclass(frozen=True, eq=False)
class Provider:
    """name is its kind, and is in its settings' names. authorize makes the headers that carry a key.

    A cloud has no one address, and is reached only as a named upstream. prefix is the start of each path that its SDK
    counts as part of the base URL, and implied a start that some SDKs leave out. parts adds patterns for the words in
    braces. Where providers share a path, a header or query parameter among signs tells whose SDK is calling.
    """

    name: str
    title: str
    address: str
    authorize: Callable[[str], dict[str, str]]
    price_list: str
    endpoints: tuple[Endpoint, ...]
    cloud: Cloud | None = None
    prefix: str = ""
    implied: str = ""
    parts: Mapping[str, str] = field(default_factory=dict)
    signs: tuple[str, ...] = ()
    tier_header: str = ""
    own_headers: Mapping[str, str] = field(default_factory=dict)  # for a request of the edge's own
    cursor: str = "after"  # the parameter that asks for a list's next page
    widely_copied: bool = False  # so that an upstream of this kind may be anyone, with any prices
    caches_unasked: bool = False
    draws_unasked: bool = False  # or speaks

    def route(self, method: str, path: str, upstream: str = "") -> Route | None:
        """The route for a decoded path with no query."""
        for endpoint, matches in self._patterns.get(method, ()):
            if match := matches(path):
                parts = match.groupdict("")
                if model := parts.get("model", ""):
                    path = path[: match.start("model")] + quote(model, safe="@") + path[match.end("model") :]
                return Route(
                    self,
                    path.removeprefix(self.prefix),
                    endpoint.api,
                    upstream,
                    model,
                    parts["id"] if endpoint.settles else "",
                    endpoint.framing,
                    parts.get("region", ""),
                    endpoint.role,
                    parts.get("id", "") if endpoint.role else "",
                )
        if self.implied and method == "POST" and not path.startswith(self.implied):
            route = self.route(method, self.implied + path, upstream)
            return route if route and not route.role else None  # /files may as well be another provider's
        return None

    @cached_property
    def _patterns(self) -> dict[str, list[tuple[Endpoint, Callable[[str], re.Match[str] | None]]]]:
        parts = {name: f"(?P<{name}>{pattern})" for name, pattern in {**_PARTS, **self.parts}.items()}
        patterns: dict[str, list[tuple[Endpoint, Callable[[str], re.Match[str] | None]]]] = {}
        for endpoint in self.endpoints:
            matches = re.compile(endpoint.path.format_map(parts), re.ASCII).fullmatch
            patterns.setdefault(endpoint.method, []).append((endpoint, matches))
        return patterns


FILES: Final = (
    Endpoint("POST", "/v1/files", role="upload"),
    Endpoint("GET", "/v1/files", role="list"),
    Endpoint("GET", "/v1/files/{id}", role="show"),
    Endpoint("GET", "/v1/files/{id}/content", role="download"),
    Endpoint("DELETE", "/v1/files/{id}", role="delete"),
)


def batches_at(path: str) -> tuple[Endpoint, ...]:
    return (
        Endpoint("POST", path, role="submit"),
        Endpoint("GET", path, role="list"),
        Endpoint("GET", path + "/{id}", role="show"),
        Endpoint("POST", path + "/{id}/cancel", role="show"),
    )


def key_in(header: str) -> Callable[[str], dict[str, str]]:
    scheme = "Bearer " if header == "authorization" else ""
    return lambda key: {header: scheme + key}
