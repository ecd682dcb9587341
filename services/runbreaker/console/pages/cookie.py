"""The sign-in cookie. It needs no store and no shared secret, so any console accepts what another issued.

The cookie is the member's token under a one-time pad, drawn from the token's stored hash and the cookie's own fields.
Whoever has only the cookie cannot recover the token or move the expiry. Whoever has only the directory, and so the
hash, cannot make a cookie, since it must open to the token itself.
"""

import base64
import hashlib
import hmac
import secrets
from typing import Final

from runbreaker.log.directory import Directory
from runbreaker.schemas.directory import MemberEntry, hash_secret

LIFETIME_SECONDS: Final = 12 * 3600


def seal(member: MemberEntry, token: str, now: int) -> str:
    """A cookie for this member, good for LIFETIME_SECONDS from `now`, in Unix seconds."""
    fields = f"{member.org_id}.{member.id}.{now + LIFETIME_SECONDS}.{secrets.token_hex(16)}"
    return f"{fields}.{base64.b16encode(_pad(token.encode(), member, fields)).decode()}"


def unseal(cookie: str, directory: Directory, now: int) -> MemberEntry | None:
    """The member whose cookie this is, unless it is forged or expired or they have been removed."""
    try:
        fields, sealed = cookie.rsplit(".", 1)
        org_id, member_id, expires, _ = fields.split(".")
        member = directory.orgs[org_id].members[member_id]
        token = _pad(base64.b16decode(sealed), member, fields).decode()
        current = now < int(expires) and not member.removed_at
    except (KeyError, ValueError):
        return None
    return member if current and hmac.compare_digest(hash_secret(token), member.token_hash) else None


def is_news(cookie: str, directory: Directory) -> bool:
    """It names a member whom another console may know of and this one not yet."""
    org_id, _, rest = cookie.partition(".")
    org = directory.orgs.get(org_id)
    return bool(rest) and (org is None or rest.partition(".")[0] not in org.members)


def csrf_token(cookie: str) -> str:
    """What this session's forms carry. Another site cannot read the cookie, so it cannot work this out."""
    return hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()


def _pad(data: bytes, member: MemberEntry, fields: str) -> bytes:
    pad = hashlib.shake_256(f"runbreaker session.{member.token_hash}.{fields}".encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
