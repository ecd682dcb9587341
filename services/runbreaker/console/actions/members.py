"""Members, and the organizations that they belong to."""

from typing import Final

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.credentials import new_id, new_member, new_token
from runbreaker.console.errors import ConsoleError, not_found
from runbreaker.console.inputs import Data, Input, Name, parse
from runbreaker.console.paging import Page, Paging, page_in_memory
from runbreaker.console.views import Time, View
from runbreaker.schemas import directory
from runbreaker.schemas.commands import AddMember, CreateOrg, RemoveMember
from runbreaker.schemas.fields import DEFAULT_ORG, Role


class NewMember(Input):
    name: Name
    role: Role


class NewOrg(Input):
    name: Name


class Org(View):
    id: str
    name: str
    created_at: Time

    @classmethod
    def of(cls, org: directory.OrgEntry) -> "Org":
        return cls(id=org.org_id, name=org.name, created_at=org.created_at)


class CreatedOrg(Org):
    owner_token: str


class Member(View):
    id: str
    name: str
    role: Role
    created_at: Time
    removed_at: Time | None

    @classmethod
    def of(cls, member: directory.MemberEntry) -> "Member":
        return cls(
            id=member.id,
            name=member.name,
            role=member.role,
            created_at=member.created_at,
            removed_at=member.removed_at or None,
        )


class CreatedMember(Member):
    token: str


class Me(Member):
    org: Org


@action("viewer")
async def get_me(session: Session) -> Me:
    """Say whose token this is."""
    return Me(**dict(Member.of(session.member)), org=await get_org(session))


@action("viewer")
async def get_org(session: Session) -> Org:
    """Read the organization."""
    return Org.of(session.org.entry)


@action("owner")
async def create_org(session: Session, body: Data) -> CreatedOrg:
    """Make an organization, as an Owner of `default`. Its first Owner's token is shown only in this answer."""
    if session.org_id != DEFAULT_ORG:
        raise ConsoleError(403, "forbidden", f"Only an Owner of the organization `{DEFAULT_ORG}` may make another.")
    new, org_id, token = parse(NewOrg, body), new_id("org"), new_token()
    owner = new_member(org_id, "Owner", "owner", token)
    await session.change(CreateOrg(org_id=org_id, actor=session.member.id, name=new.name, owner=owner))
    return CreatedOrg(**dict(Org.of(session.context.directory.orgs[org_id].entry)), owner_token=token)


@action("viewer")
async def list_members(session: Session, query: Data) -> Page[Member]:
    """List the present members, oldest first."""
    present = (member for member in session.org.members.values() if not member.removed_at)
    return page_in_memory(present, query, lambda member: (member.created_at, member.id), Member.of)


@action("viewer")
async def get_member(session: Session, member_id: str) -> Member:
    """Read a member, present or removed."""
    return Member.of(await session.find("member", session.org.members, member_id))


@action("owner")
async def add_member(session: Session, body: Data) -> CreatedMember:
    """Add a member. Their token is shown only in this answer."""
    new, token = parse(NewMember, body), new_token()
    member = new_member(session.org_id, new.name, new.role, token)
    await session.change(AddMember(org_id=session.org_id, actor=session.member.id, member=member))
    return CreatedMember(**dict(await get_member(session, member.id)), token=token)


@action("owner")
async def remove_member(session: Session, member_id: str) -> Member:
    """Remove a member, unless they are the last Owner."""
    command = RemoveMember(org_id=session.org_id, actor=session.member.id, member_id=member_id)
    await session.change(command, malformed=not_found("member"))
    return await get_member(session, member_id)


ENDPOINTS: Final = (
    Endpoint("GET", "/me", get_me),
    Endpoint("GET", "/org", get_org),
    Endpoint("POST", "/orgs", create_org, body=NewOrg, status=201),
    Endpoint("GET", "/members", list_members, query=Paging),
    Endpoint("POST", "/members", add_member, body=NewMember, status=201),
    Endpoint("GET", "/members/{member_id}", get_member),
    Endpoint("DELETE", "/members/{member_id}", remove_member),
)
