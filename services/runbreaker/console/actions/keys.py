"""Callers' keys."""

from typing import Final

from pydantic import Field

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.credentials import new_id, new_key_secret
from runbreaker.console.errors import not_found
from runbreaker.console.inputs import Data, Input, Name, Tags, parse
from runbreaker.console.paging import Page, Paging, page_in_memory
from runbreaker.console.views import Time, View
from runbreaker.schemas.commands import CreateKey, RevokeKey
from runbreaker.schemas.directory import KeyEntry, hash_secret


class NewKey(Input):
    name: Name
    tags: Tags = Field(default={}, description="Put on every receipt of this key, over the caller's own tags.")
    require_run: bool = Field(default=False, description="Refuse calls that name no run.")


class Key(View):
    """`hint` is the secret's last characters."""

    id: str
    name: str
    hint: str
    tags: dict[str, str]
    require_run: bool
    created_at: Time
    revoked_at: Time | None

    @classmethod
    def of(cls, key: KeyEntry) -> "Key":
        return cls(
            id=key.id,
            name=key.name,
            hint=key.hint,
            tags=key.tags,
            require_run=key.require_run,
            created_at=key.created_at,
            revoked_at=key.revoked_at or None,
        )


class CreatedKey(Key):
    secret: str


@action("viewer")
async def list_keys(session: Session, query: Data) -> Page[Key]:
    """List keys, oldest first, revoked ones too."""
    return page_in_memory(session.org.keys.values(), query, lambda key: (key.created_at, key.id), Key.of)


@action("viewer")
async def get_key(session: Session, key_id: str) -> Key:
    """Read a key."""
    return Key.of(await session.find("key", session.org.keys, key_id))


@action("admin")
async def create_key(session: Session, body: Data) -> CreatedKey:
    """Make a key. Its secret is shown only in this answer."""
    new, secret = parse(NewKey, body), new_key_secret()
    key = KeyEntry(session.org_id, new_id("key"), new.name, hash_secret(secret), secret[-4:], new.tags, new.require_run)
    await session.change(CreateKey(org_id=session.org_id, actor=session.member.id, key=key))
    return CreatedKey(**dict(Key.of(session.org.keys[key.id])), secret=secret)


@action("admin")
async def revoke_key(session: Session, key_id: str) -> Key:
    """Revoke a key for good."""
    command = RevokeKey(org_id=session.org_id, actor=session.member.id, key_id=key_id)
    await session.change(command, malformed=not_found("key"))
    return await get_key(session, key_id)


ENDPOINTS: Final = (
    Endpoint("GET", "/keys", list_keys, query=Paging),
    Endpoint("POST", "/keys", create_key, body=NewKey, status=201),
    Endpoint("GET", "/keys/{key_id}", get_key),
    Endpoint("DELETE", "/keys/{key_id}", revoke_key),
)
