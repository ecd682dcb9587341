"""Who is calling and on which run, and what of their request may travel on to a provider."""

from dataclasses import dataclass
from typing import Final
from urllib.parse import unquote_plus

from aiohttp import web
from multidict import CIMultiDict

from runbreaker.edge import refusals
from runbreaker.edge.run_headers import read_run_headers
from runbreaker.log.directory import Org
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.schemas.commands import RunTerms
from runbreaker.schemas.directory import KeyEntry

OWN_PREFIXES: Final = ("x-recovea-", "x-runbreaker-", "x_recovea_", "x_runbreaker_")
HOP_HEADERS: Final = frozenset(
    {
        "connection",
        "content-encoding",
        "content-length",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_KEY_HEADERS: Final = frozenset({"authorization", "x-api-key", "x-goog-api-key", "api-key"})
_WITHHELD: Final = HOP_HEADERS | {
    "accept-encoding",
    "cookie",
    "expect",
    "host",
    "http2-settings",
    "referer",
    # These would make a free route into another.
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
}
_KEY_PARAMETERS: Final = frozenset({"key", "$key"})
_MAX_KEYS: Final = 4


@dataclass(slots=True)
class Caller:
    """`headers` and `query` hold nothing of runbreaker's own: no key and no run header."""

    key: KeyEntry
    org: Org
    run: RunTerms
    tags: dict[str, str]
    headers: CIMultiDict[str]
    query: str

    @property
    def limited(self) -> bool:
        """Whether an armed limit applies, so that the ledger must agree before anything is spent."""
        return bool(self.run.id) or any(cap.armed for cap in (*self.key.caps, *self.org.entry.caps))

    def require_run(self) -> None:
        if self.key.require_run and not self.run.id:
            raise refusals.RUN_REQUIRED()


async def identify(request: web.BaseRequest, link: Link) -> Caller:
    secrets: list[str] = []
    own: list[tuple[str, str]] = []
    others: list[tuple[str, str]] = []
    for header in request.headers.items():
        name = header[0].lower()
        if name in _KEY_HEADERS:
            secrets.append(header[1].strip().rpartition(" ")[2])  # with or without "Bearer"
        elif name.startswith(OWN_PREFIXES):
            own.append((name, header[1]))
        elif name not in _WITHHELD:
            others.append(header)

    parameters: list[str] = []
    if query := request.rel_url.raw_query_string:
        for parameter in query.split("&"):
            name, _, value = parameter.partition("=")
            if unquote_plus(name) in _KEY_PARAMETERS:
                secrets.append(unquote_plus(value))
            else:
                parameters.append(parameter)

    secret, key = await _find_key(secrets, link)
    run, tags = read_run_headers(own)
    headers = CIMultiDict([header for header in others if secret not in header[1]])
    if query:
        query = "&".join(parameter for parameter in parameters if secret not in unquote_plus(parameter))
    return Caller(key, link.directory.orgs[key.org_id], run, tags, headers, query)


async def _find_key(secrets: list[str], link: Link) -> tuple[str, KeyEntry]:
    """Some tools fill one place with a placeholder and another with the key, so each place is tried."""
    for secret in secrets:
        if (key := link.directory.key(secret)) and not key.revoked_at:
            return secret, key
    given = [secret for secret in dict.fromkeys(secrets) if secret][:_MAX_KEYS]
    try:
        for secret in given:
            if key := await link.key(secret):
                return secret, key
    except LogUnavailableError as error:
        raise refusals.unverifiable(f"the key is new to this edge, and {error}") from None
    raise refusals.INVALID_API_KEY(problem="The key is unknown or revoked." if given else "No key was given.")
