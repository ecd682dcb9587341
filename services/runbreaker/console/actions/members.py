"""Members, and the organizations that they belong to."""

from contextlib import suppress
from typing import Final

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.auth.bootstrap import OPERATOR
from runbreaker.console.auth.credentials import new_id, new_member, new_token
from runbreaker.console.context import Session
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import Data, Edit, Input, Name, parse
from runbreaker.console.paging import Page, Paging, page_in_memory
from runbreaker.console.views import Time, View
from runbreaker.schemas import directory
from runbreaker.schemas.commands import AddMember, CreateOrg, NoteOrg, RemoveMember
from runbreaker.schemas.fields import DEFAULT_ORG, Role


class NewMember(Input):
    name: Name
    role: Role


class MemberChange(Edit):
    """A field that is left out stays as it is."""

    name: Name = ""
    role: Role = "viewer"


class NewOrg(Input):
    name: Name


class Org(View):
    """With `adoption_due`, what the last upgrade added is refused until the operator adopts it."""

    id: str
    name: str
    created_at: Time
    adoption_due: bool


class CreatedOrg(Org):
    owner_token: str


class Member(View):
    """With `sso`, the identity provider made them, and their groups there give their role at each sign-in."""

    id: str
    name: str
    role: Role
    sso: bool
    created_at: Time
    removed_at: Time | None

    @classmethod
    def of(cls, member: directory.MemberEntry) -> "Member":
        return cls.from_row(member, sso=bool(member.subject))


class CreatedMember(Member):
    token: str


class Me(Member):
    org: Org


@action("viewer", developer=True)
async def get_me(session: Session) -> Me:
    """Say whose token this is."""
    return Me(**dict(Member.of(session.member)), org=await get_org(session))


@action("viewer", developer=True)
async def get_org(session: Session) -> Org:
    """Read the organization."""
    return _org(session, session.org_id)


@action("owner")
async def list_orgs(session: Session, query: Data) -> Page[Org]:
    """List all organizations, oldest first, as an Owner of `default`."""
    _require_default(session)
    orgs = (org.entry for org in session.context.directory.orgs.values())
    return await page_in_memory(
        session, "orgs", orgs, query, lambda org: (org.created_at, org.org_id), lambda org: _org(session, org.org_id)
    )


@action("owner")
async def create_org(session: Session, body: Data) -> CreatedOrg:
    """Make an organization, as an Owner of `default`. Its first Owner's token is shown only in this answer."""
    _require_default(session)
    new, org_id, token = parse(NewOrg, body), new_id("org", session.seed), new_token(session.seed)
    owner, orgs = new_member(org_id, "Owner", "owner", token, session.seed), session.context.directory.orgs
    made = await session.create(
        CreateOrg(org_id=org_id, actor=OPERATOR, name=new.name, owner=owner),
        lambda: orgs[org_id].entry.created_at if org_id in orgs else 0,
    )
    if made:
        with suppress(ConsoleError):  # the token must be shown, even if the note cannot be made
            await session.change(NoteOrg(org_id=session.org_id, actor=session.member.id, made_id=org_id, name=new.name))
    return CreatedOrg(**dict(_org(session, org_id)), owner_token=token)


@action("viewer")
async def list_members(session: Session, query: Data) -> Page[Member]:
    """List the present members, oldest first."""
    present = (member for member in session.org.members.values() if not member.removed_at)
    return await page_in_memory(
        session, "members", present, query, lambda member: (member.created_at, member.id), Member.of
    )


@action("viewer")
async def get_member(session: Session, member_id: str) -> Member:
    """Read a member, present or removed."""
    return Member.of(await session.find("member", session.org.members, member_id))


@action("owner")
async def add_member(session: Session, body: Data) -> CreatedMember:
    """Add a member. Their token is shown only in this answer."""
    new, token = parse(NewMember, body), new_token(session.seed)
    member = new_member(session.org_id, new.name, new.role, token, session.seed)
    await session.create(
        AddMember(org_id=session.org_id, actor=session.member.id, member=member),
        lambda: session.org.members.get(member.id, member).created_at,
    )
    return CreatedMember(**dict(await get_member(session, member.id)), token=token)


@action("owner")
async def change_member(session: Session, member_id: str, body: Data) -> Member:
    """Change a member's name or role, unless that leaves no Owner. Making them a Viewer revokes their own keys."""
    given, member = parse(MemberChange, body).model_dump(exclude_unset=True), await get_member(session, member_id)
    if member.sso:
        message = "This member's name and role come from the identity provider at each sign-in. Change them there."
        raise ConsoleError(409, "conflict", message)
    if given:
        name, role = given.get("name", member.name), given.get("role", member.role)
        await session.edit_member(member_id, name, role)
    return await get_member(session, member_id)


@action("owner")
async def remove_member(session: Session, member_id: str) -> Member:
    """Remove a member, unless they are the last Owner. The keys that they made as a Developer are revoked."""
    if (await get_member(session, member_id)).role != "owner":
        await session.revoke_keys_of(member_id)  # first too, so that an outage leaves a removal that can be repeated
    await session.change(RemoveMember(org_id=session.org_id, actor=session.member.id, member_id=member_id))
    await session.revoke_keys_of(member_id)
    return await get_member(session, member_id)


def _require_default(session: Session) -> None:
    if session.org_id != DEFAULT_ORG:
        message = f"Only an Owner of the organization `{DEFAULT_ORG}` may list organizations or make another."
        raise ConsoleError(403, "forbidden", message)


def _org(session: Session, org_id: str) -> Org:
    link = session.context.link
    return Org.from_row(link.directory.orgs[org_id].entry, id=org_id, adoption_due=link.adoption_due(org_id))


ENDPOINTS: Final = (
    Endpoint("GET", "/me", get_me),
    Endpoint("GET", "/org", get_org),
    Endpoint("GET", "/orgs", list_orgs, query=Paging),
    Endpoint("POST", "/orgs", create_org, body=NewOrg, status=201),
    Endpoint("GET", "/members", list_members, query=Paging),
    Endpoint("POST", "/members", add_member, body=NewMember, status=201),
    Endpoint("GET", "/members/{member_id}", get_member),
    Endpoint("PATCH", "/members/{member_id}", change_member, body=MemberChange),
    Endpoint("DELETE", "/members/{member_id}", remove_member),
)
