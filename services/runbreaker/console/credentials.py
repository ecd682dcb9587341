"""Makes ids, keys and tokens. A prefix says what each is, to people and to secret scanners."""

import secrets

from runbreaker.schemas.directory import MemberEntry, hash_secret
from runbreaker.schemas.fields import Role


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def new_key_secret() -> str:
    return f"rbk_{secrets.token_hex(24)}"


def new_token() -> str:
    return f"rbt_{secrets.token_hex(24)}"


def new_member(org_id: str, name: str, role: Role, token: str) -> MemberEntry:
    return MemberEntry(org_id, new_id("mem"), name, role, hash_secret(token))
