"""The sign-in cookie. It needs no store and no shared secret, so any console accepts what another issued.

The cookie is the member's token under a one-time pad, drawn from the token's stored hash and the cookie's own fields.
Whoever has only the cookie cannot recover the token or move the expiry. Whoever has only the directory, and so the
hash, cannot make a cookie, since it must open to the token itself.

A member who came by single sign-on has no token. In its place stands one derived from the consoles' client secret.
"""

import base64
import hashlib
import hmac
import secrets
from typing import Final, NamedTuple

from runbreaker.console.context import Context
from runbreaker.console.settings import ConsoleSettings
from runbreaker.log.directory import Directory
from runbreaker.schemas.directory import MemberEntry, hash_secret

LIFETIME_SECONDS: Final = 12 * 3600


class SignedIn(NamedTuple):
    member: MemberEntry
    session_id: str
    cookie: str


def issue(member: MemberEntry, token: str, now: int, session_id: str = "") -> str:
    """A cookie for this member, good for LIFETIME_SECONDS from `now`, in Unix seconds."""
    fields = f"{member.org_id}.{member.id}.{now + LIFETIME_SECONDS}.{session_id or secrets.token_hex(16)}"
    return f"{fields}.{base64.b16encode(_pad(token.encode(), member, fields)).decode()}"


def verify(cookie: str, context: Context, now: int) -> SignedIn | None:
    """None if the cookie is forged, expired or signed out of, or its member has been removed."""
    try:
        fields, padded = cookie.rsplit(".", 1)
        org_id, member_id, expires, session_id = fields.split(".")
        member = context.directory.orgs[org_id].members[member_id]
        token = _pad(base64.b16decode(padded), member, fields).decode()
        current = now < int(expires) and not member.removed_at and session_id not in member.ended_sessions
    except (KeyError, ValueError):
        return None
    wanted = member.token_hash
    if member.subject and context.settings.oidc_client_secret:
        wanted = hash_secret(sso_token(member, context.settings))
    return SignedIn(member, session_id, cookie) if current and hmac.compare_digest(hash_secret(token), wanted) else None


def sso_token(member: MemberEntry, settings: ConsoleSettings) -> str:
    assert settings.oidc_client_secret
    secret = settings.oidc_client_secret.get_secret_value().encode()
    return hmac.new(secret, f"runbreaker sign-on.{member.token_hash}".encode(), "sha256").hexdigest()


def names_unknown_member(cookie: str, directory: Directory) -> bool:
    """Whether this console's directory lacks the member, whom another console may have just added."""
    org_id, _, rest = cookie.partition(".")
    org = directory.orgs.get(org_id)
    return bool(rest) and (org is None or rest.partition(".")[0] not in org.members)


def csrf_token(cookie: str) -> str:
    """What this session's forms carry. Another site cannot read the cookie, so it cannot work this out."""
    return hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()


def form_seed(cookie: str, form: str) -> str:
    """A secret that is the same only for the same form, sent in the same sign-in."""
    return hmac.new(cookie.encode(), f"form.{form}".encode(errors="replace"), "sha256").hexdigest()


def _pad(data: bytes, member: MemberEntry, fields: str) -> bytes:
    pad = hashlib.shake_256(f"runbreaker session.{member.token_hash}.{fields}".encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
