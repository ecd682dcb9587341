"""The directory's rows: the configuration that the ledger hands to every edge and console."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from runbreaker.schemas.fields import (
    MAX_TTL,
    WHOLE,
    Digest,
    Id,
    Limit,
    Mode,
    Name,
    Rate,
    Role,
    Tags,
    Text,
    TripType,
    Window,
)
from runbreaker.schemas.money import DOLLAR


def hash_secret(secret: str) -> str:
    """What is stored in place of a key or a token."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


class Price(Struct, frozen=True):
    """Nano-dollars for a million tokens. A cache rate that is null has not been set."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None
    cache_write_1h: Rate | None = None


class Policy(Struct):
    """An organization's rules for runs. Money is in nano-dollars and warn_at in millionths."""

    self_declare_threshold: Limit = 25 * DOLLAR
    default_budget: Limit = 25 * DOLLAR
    default_mode: Mode = "line"
    on_expiry: Literal["refuse", "observe"] = "refuse"
    max_wait_seconds: Annotated[int, Meta(ge=0, le=MAX_TTL)] = 300
    assumed_output_tokens: Annotated[int, Meta(ge=1, le=10**7)] = 16_384
    fallback_price: Price | None = None
    warn_at: Annotated[list[Annotated[int, Meta(gt=0, le=WHOLE)]], Meta(max_length=16)] = field(
        default_factory=lambda: [800_000]
    )
    timezone: Name = "UTC"


class Cap(Struct):
    """A limit on a key's or an organization's spend in one window. Unarmed, it is a shadow."""

    window: Window
    limit: Limit
    armed: bool = True
    mode: Literal["line", "loose"] = "line"


class OrgEntry(Struct):
    """An organization. Every change rewrites this row last, so seq tells a reader which changes it has."""

    org_id: Id
    name: Name
    created_at: int
    seq: int = 0
    policy: Policy = field(default_factory=Policy)
    caps: list[Cap] = []


class KeyEntry(Struct):
    """A caller's key. hint is the secret's last few characters; revoked_at is 0 while it works."""

    org_id: Id
    id: Id
    name: Name
    secret_hash: Digest
    hint: Name = ""
    tags: Tags = {}
    require_run: bool = False
    created_at: int = 0
    revoked_at: int = 0
    caps: list[Cap] = []


class MemberEntry(Struct):
    """Someone who may use the console. removed_at is 0 while their token works."""

    org_id: Id
    id: Id
    name: Name
    role: Role
    token_hash: Digest
    created_at: int = 0
    removed_at: int = 0


class PriceEntry(Struct):
    """An organization's own price for a model."""

    org_id: Id
    model: Name
    price: Price


class WebhookEntry(Struct):
    """A subscriber to the events after after_seq; no types means all. Its secret is derived from salt."""

    org_id: Id
    id: Id
    url: Text
    salt: Digest
    types: Annotated[list[TripType], Meta(max_length=16)] = []
    created_at: int = 0
    after_seq: int = 0


Entry = OrgEntry | KeyEntry | MemberEntry | PriceEntry | WebhookEntry


class DirectoryRow(Struct):
    """The value of a record on the directory topic, whose key is ORG/KIND/ID. A null value deletes the row."""

    entry: Entry
