"""Makes ids, keys and tokens. A prefix says what each is, to people and to secret scanners.

Each is random or, given a secret seed, follows from it: a form that is sent twice then makes the same thing.
"""

import hashlib
import secrets

from runbreaker.schemas.directory import MemberEntry, hash_secret
from runbreaker.schemas.fields import Role


def new_hex(purpose: str, size: int, seed: str = "") -> str:
    return hashlib.shake_256(f"{purpose}.{seed}".encode()).hexdigest(size) if seed else secrets.token_hex(size)


def new_id(prefix: str, seed: str = "") -> str:
    return f"{prefix}_{new_hex(prefix, 8, seed)}"


def new_key_secret(seed: str = "") -> str:
    return f"rbk_{new_hex('rbk', 24, seed)}"


def new_token(seed: str = "") -> str:
    return f"rbt_{new_hex('rbt', 24, seed)}"


def new_member(org_id: str, name: str, role: Role, token: str, seed: str = "") -> MemberEntry:
    return MemberEntry(org_id, new_id("mem", seed), name, role, hash_secret(token))
