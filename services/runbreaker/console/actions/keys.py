"""Callers' keys."""

from pydantic import Field

from runbreaker.console import views
from runbreaker.console.actions import action
from runbreaker.console.context import Session
from runbreaker.console.credentials import new_id, new_key_secret
from runbreaker.console.errors import not_found
from runbreaker.console.inputs import Data, Input, Name, Tags, parse
from runbreaker.console.paging import Page, page_in_memory
from runbreaker.schemas.commands import CreateKey, RevokeKey
from runbreaker.schemas.directory import KeyEntry, hash_secret


class NewKey(Input):
    name: Name
    tags: Tags = Field(default={}, description="Put on every receipt of this key, over the caller's own tags.")
    require_run: bool = Field(default=False, description="Refuse calls that name no run.")


@action("viewer")
async def list_keys(session: Session, query: Data) -> Page[views.Key]:
    """List keys, oldest first, revoked ones too."""
    return page_in_memory(session.org.keys.values(), query, lambda key: (key.created_at, key.id), views.Key.of)


@action("viewer")
async def get_key(session: Session, key_id: str) -> views.Key:
    """Read a key."""
    return views.Key.of(await session.find("key", session.org.keys, key_id))


@action("admin")
async def create_key(session: Session, body: Data) -> views.CreatedKey:
    """Make a key. Its secret is shown only in this answer."""
    new, secret = parse(NewKey, body), new_key_secret()
    key = KeyEntry(session.org_id, new_id("key"), new.name, hash_secret(secret), secret[-4:], new.tags, new.require_run)
    await session.change(CreateKey(org_id=session.org_id, actor=session.member.id, key=key))
    return views.CreatedKey(**dict(views.Key.of(session.org.keys[key.id])), secret=secret)


@action("admin")
async def revoke_key(session: Session, key_id: str) -> views.Key:
    """Revoke a key for good."""
    command = RevokeKey(org_id=session.org_id, actor=session.member.id, key_id=key_id)
    await session.change(command, malformed=not_found("key"))
    return await get_key(session, key_id)
