"""Where calls go, and the one place that holds the providers' keys."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from pydantic import SecretStr, TypeAdapter, ValidationError
from yarl import URL

from runbreaker.edge import refusals
from runbreaker.edge.aiohttp_internals import SentOnce
from runbreaker.edge.caller import Caller
from runbreaker.edge.connection import MAX_HEAD_BYTES
from runbreaker.edge.settings import ApiKey, EdgeSettings, NamedUpstream
from runbreaker.edge.traffic import Exchange
from runbreaker.providers.provider import Route, key_in
from runbreaker.providers.routes import PROVIDERS
from runbreaker.schemas.errors import SetupError

SLICE_BYTES: Final = 512 * 1024

_READ_AHEAD_BYTES: Final = 64 * 1024
# A request that meets a closing connection cannot be sent again, since nothing shows that it was not billed. So the
# edge lets go first. Common servers drop an idle connection after 2 or 5 seconds; the providers' own wait for minutes.
_IDLE_SECONDS: Final = 1.0
_PROVIDER_IDLE_SECONDS: Final = 15.0
# A NAT forgets a connection that is silent for minutes, as a long plain call's is. macOS names the first otherwise.
_KEEP_ALIVE: Final = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 5}


@dataclass(frozen=True, slots=True)
class Upstream:
    title: str
    base_url: str
    credentials: dict[str, str]

    @classmethod
    def of(
        cls, title: str, base_url: str, authorize: Callable[[str], dict[str, str]], key: SecretStr | None
    ) -> "Upstream":
        return cls(title, str(URL(base_url)).rstrip("/"), authorize(key.get_secret_value()) if key else {})


class Upload(SentOnce):
    """A request's body, let go of once it is sent. Until `left`, the provider cannot have billed the call."""

    def __init__(self, exchange: Exchange, body: bytes) -> None:
        super().__init__(body, "application/json")
        self._exchange = exchange
        self._counted = exchange.buffered
        self.left = False

    async def write(self, writer: AbstractStreamWriter) -> None:
        body = memoryview(self.take())
        while len(body) > SLICE_BYTES:
            await writer.write(body[:SLICE_BYTES])
            body = body[SLICE_BYTES:]
        self.left = True
        await writer.write(body)
        self._exchange.count(-min(self._counted, self._exchange.buffered))


class Upstreams:
    def __init__(self, settings: EdgeSettings) -> None:
        self._settings = settings
        self._providers: dict[str, Upstream] = {}
        for name, provider in PROVIDERS.items():
            base_url, key = getattr(settings, f"{name}_base_url"), getattr(settings, f"{name}_api_key")
            if key or base_url not in (None, provider.address):
                self._providers[name] = Upstream.of(
                    provider.title, base_url or provider.address, provider.authorize, key
                )
        self._named = {
            name: Upstream.of(
                f"The upstream {name}", named.base_url, key_in(named.api_key_header), _key_of(name, named)
            )
            for name, named in settings.upstreams.items()
        }
        self._proxy = _proxy_url(settings.provider_proxy) if settings.provider_proxy else None

    def start(self) -> None:
        self._session = self._new_session(_IDLE_SECONDS)
        self._provider_session = self._new_session(_IDLE_SECONDS if self._proxy else _PROVIDER_IDLE_SECONDS)

    def _new_session(self, idle_seconds: float) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=idle_seconds, socket_factory=_kept_alive),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, connect=self._settings.connect_timeout),
            proxy=self._proxy,
            read_bufsize=_READ_AHEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
        )

    async def stop(self) -> None:
        await self._session.close()
        await self._provider_session.close()

    def find(self, route: Route) -> Upstream:
        if route.upstream:
            if route.upstream not in self._named:
                raise refusals.UNKNOWN_UPSTREAM(name=refusals.quoted(route.upstream))
            return self._named[route.upstream]
        if route.provider.name not in self._providers:
            variable = f"RUNBREAKER_{route.provider.name.upper()}_API_KEY"
            raise refusals.UPSTREAM_NOT_CONFIGURED(upstream=route.provider.title, variable=variable)
        return self._providers[route.provider.name]

    async def send(
        self, exchange: Exchange, caller: Caller, upstream: Upstream, route: Route, upload: Upload | None, stream: bool
    ) -> aiohttp.ClientResponse:
        """The provider's reply, up to the end of its headers. Redirects are not followed: they would take the key."""
        headers = caller.headers
        headers.extend(upstream.credentials)
        # Compression holds events back, and its state would be most of an open stream's memory.
        headers["Accept-Encoding"] = "identity" if stream else "gzip, deflate"
        if upload is not None:
            headers["Content-Type"] = "application/json"  # the provider must read the body as it was priced
        url = f"{upstream.base_url}{route.path}?{caller.query}" if caller.query else upstream.base_url + route.path
        exchange.allow(self._settings.provider_timeout)
        session = self._provider_session if upstream.base_url == route.provider.address else self._session
        exchange.reply = await session.request(
            exchange.request.method, URL(url, encoded=True), headers=headers, data=upload, allow_redirects=False
        )
        return exchange.reply


def _kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _key_of(name: str, named: NamedUpstream) -> SecretStr | None:
    if named.api_key_file is None:
        return named.api_key
    try:
        key: SecretStr = TypeAdapter(ApiKey).validate_python(named.api_key_file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"The api_key_file of the upstream {name} cannot be read: {error}") from None
    except (ValidationError, UnicodeError):
        raise SetupError(
            f"The api_key_file of the upstream {name} must hold one line of ASCII text, without quotes."
        ) from None
    return key


def _proxy_url(secret: SecretStr) -> URL:
    try:
        url = URL(secret.get_secret_value().strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError("RUNBREAKER_PROVIDER_PROXY must be a URL such as http://proxy.internal:3128.")
    return url
