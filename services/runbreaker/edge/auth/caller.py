"""Who is calling and on which run, and what of their request may travel on to a provider."""

import re
import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Final, TypeVar
from urllib.parse import unquote_plus

from aiohttp import web
from multidict import CIMultiDict

from runbreaker.edge import refusals
from runbreaker.edge.auth import origins, run_tokens
from runbreaker.edge.auth.run_headers import NO_RUN, read_fields, read_run_headers, terms_of
from runbreaker.edge.refusals import quoted
from runbreaker.log.directory import Org
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.metering.providers.provider import Route
from runbreaker.schemas.commands import Admit, Quote, Request, RunTerms, RunToken
from runbreaker.schemas.directory import KeyEntry, hash_secret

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
KEY_HEADERS: Final = frozenset({"authorization", "x-api-key", "x-goog-api-key", "api-key"})
# These name or prove the caller's own account, and the key that goes with them is the operator's.
ACCOUNT_HEADERS: Final = {
    "anthropic-organization-id",
    "anthropic-user-profile-id",
    "anthropic-workspace-id",
    "chatgpt-account-id",
    "cookie",
    "ocp-apim-subscription-key",
    "openai-organization",
    "openai-project",
    "x-amz-content-sha256",
    "x-amz-date",
    "x-amz-security-token",
    "x-goog-iam-authorization-token",
    "x-goog-user-project",
    "x-hf-bill-to",
    "x-ms-authorization-auxiliary",
}
_WITHHELD: Final = {
    *HOP_HEADERS,
    *ACCOUNT_HEADERS,
    "accept-encoding",
    "expect",
    "host",
    "http2-settings",
    "referer",
    # These would make a free route into another.
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
}
KEY_PARAMETERS: Final = frozenset({"key", "$key"})
_ACCOUNT_PARAMETERS: Final = frozenset({"access_token", "oauth_token", "userProject", "$userProject"})
_MAX_KEYS: Final = 4
_signed_by: Final = re.compile(r"AWS4-\S+ +Credential=([^/]*)").match

AnyRequest = TypeVar("AnyRequest", bound=Request)


@dataclass(slots=True)
class Caller:
    """`headers` and `query` hold nothing of runbreaker's own: no key and no run header.

    `secret` is the key or run token as it was given. With a run token, `key` is the key that opened the run.
    """

    key: KeyEntry
    org: Org
    run: RunTerms
    tags: dict[str, str]
    headers: CIMultiDict[str]
    query: str
    secret: str = field(repr=False)
    token: RunToken | None = None
    agent_id: str = ""
    trace_id: str = ""

    @property
    def limited(self) -> bool:
        """Whether the ledger must agree before anything is spent: an armed limit applies, or a tag is lacking."""
        key, org = self.key, self.org
        if self.run.id or any(cap.armed for cap in (*key.caps, *org.entry.caps)):
            return True
        if not org.tag_caps and not key.require_tags:
            return False
        tags = self.tags | key.tags
        return not all(map(tags.get, key.require_tags)) or any(
            cap.armed for name, value in tags.items() for cap in org.caps_on(name, value)
        )

    def on_run(self, command: AnyRequest) -> AnyRequest:
        """The command, made on this caller's run and with its tags and token."""
        command.run, command.tags, command.token = self.run, self.tags, self.token
        command.secret_hash = "" if self.token else hash_secret(self.secret)
        return command

    def admit(self, route: Route, model: str, quote: Quote) -> Admit:
        """The command that asks the ledger for a model call."""
        command = self.on_run(Admit(org_id=self.key.org_id, key_id=self.key.id, model=model, quote=quote))
        command.provider = route.upstream or route.provider.name
        command.agent_id, command.trace_id = self.agent_id, self.trace_id
        return command

    def require_run(self) -> None:
        if not self.run.id and (self.key.require_run or self.key.runs):
            other = f", or send {' or '.join(origins.source_headers(self.key.runs))}" if self.key.runs else ""
            raise refusals.RUN_REQUIRED(other=other)

    def require_model(self, model: str) -> None:
        """In a key's patterns only * and ? are special: some models' names have brackets."""
        patterns = self.key.models
        if patterns and not any(fnmatchcase(model, pattern.replace("[", "[[]")) for pattern in patterns):
            raise refusals.MODEL_NOT_ALLOWED(param="model", model=quoted(model), allowed=", ".join(patterns))


async def identify(request: web.BaseRequest, link: Link, new_run_id: str = "") -> Caller:
    """A run token is taken at its word here. `new_run_id` is for a request that opens a run and may name none."""
    secrets: list[str] = []
    own: list[tuple[str, str]] = []
    others: list[tuple[str, str]] = []
    for header in request.headers.items():
        name = header[0].lower()
        if name in KEY_HEADERS:
            secrets.append(_secret_in(header[1].strip()))
        elif name.startswith(OWN_PREFIXES):
            own.append((name, header[1]))
        elif name not in _WITHHELD:
            others.append(header)

    parameters: list[str] = []
    if query := request.rel_url.raw_query_string:
        for parameter in query.split("&"):
            name, _, value = parameter.partition("=")
            if (name := unquote_plus(name)) in KEY_PARAMETERS:
                secrets.append(unquote_plus(value))
            elif name not in _ACCOUNT_PARAMETERS:
                parameters.append(parameter)

    secret, key, token = _working(secrets, link) or await _find_key(secrets, link)
    headers = CIMultiDict([header for header in others if secret not in header[1]])
    if query:
        query = "&".join(parameter for parameter in parameters if secret not in unquote_plus(parameter))
    told = headers
    if key.runs or origins.AGENT_HEADER in request.headers:
        told = CIMultiDict([*headers.items(), *(header for header in own if secret not in header[1])])

    if key.runs and not token and not new_run_id:
        asked, tags = read_fields(own)
        run = terms_of(asked) if "id" in asked else origins.key_run(key.id, key.runs, told, asked) or NO_RUN
    else:
        run, tags = read_run_headers(own, new_run_id or (token.run_id if token else ""))
    org, agent_id, trace_id = link.directory.orgs[key.org_id], origins.agent_id(told), origins.trace_id(told)
    return Caller(key, org, run, tags, headers, query, secret, token, agent_id, trace_id)


def _secret_in(value: str) -> str:
    """With or without "Bearer". boto3 sends no bearer token over plain HTTP, so it may be a signature's key id."""
    signed = _signed_by(value)
    return signed[1] if signed else value.rpartition(" ")[2]


async def _find_key(secrets: list[str], link: Link) -> tuple[str, KeyEntry, RunToken | None]:
    """Some tools fill one place with a placeholder and another with the key, so each place is tried."""
    given = [secret for secret in dict.fromkeys(secrets) if secret][:_MAX_KEYS]
    try:
        for secret in given:
            await link.key(secret)  # reads the directory to its end, if the secret is not in it
            if found := _working([secret], link):
                return found
    except LogUnavailableError as error:
        raise refusals.unverifiable(f"the key is new to this edge, and {error}") from None
    if any((key := _key_of(secret, link)[0]) and not key.revoked_at for secret in given):
        raise refusals.INVALID_API_KEY(problem="The key has expired.")
    raise refusals.INVALID_API_KEY(problem="The key is unknown or revoked." if given else "No key was given.")


def _working(secrets: list[str], link: Link) -> tuple[str, KeyEntry, RunToken | None] | None:
    """A run token goes before a key: an agent that was handed one must not slip its run by a key in its settings."""
    if len(secrets) > 1:
        secrets = sorted(secrets, key=lambda secret: not secret.startswith(run_tokens.PREFIX))
    for secret in secrets:
        key, token = _key_of(secret, link)
        if key and key.works_at(int(time.time() * 1000)):
            return secret, key, token
    return None


def _key_of(secret: str, link: Link) -> tuple[KeyEntry | None, RunToken | None]:
    if secret.startswith(run_tokens.PREFIX) and (claim := run_tokens.claim_of(secret)):
        org = link.directory.orgs.get(claim.org_id)
        return org.keys.get(claim.key_id) if org else None, claim.token
    return link.directory.key(secret), None
