"""Members, and the making of further organizations."""

from aiohttp import web

from runbreaker.console.actions import members
from runbreaker.console.errors import ConsoleError
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.schemas.fields import DEFAULT_ORG


async def members_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            created = await members.add_member(visit.session, visit.form.given("name", "role"))
    present = sorted((each for each in visit.org.members.values() if not each.removed_at), key=lambda m: m.created_at)
    return visit.render(
        "members.html",
        members=present,
        created=created,
        editor=visit.may(members.add_member),
        founder=visit.may(members.create_org) and visit.member.org_id == DEFAULT_ORG,
    )


async def remove_page(visit: Visit) -> web.Response:
    member = await members.get_member(visit.session, visit.query("id"))
    whose = "This is you: your" if member.id == visit.member.id else "Their"
    return await visit.confirm(
        lambda: members.remove_member(visit.session, member.id),
        question=f"Remove {member.name}?",
        consequence=f"{whose} token and sign-ins stop working at once. Keys and past changes stay as they are.",
        verb="Remove member",
        back="/members",
        done="The member is removed.",
    )


async def new_org_page(visit: Visit) -> web.Response:
    if visit.member.org_id != DEFAULT_ORG:
        raise ConsoleError(403, "forbidden", f"Only an Owner of the organization `{DEFAULT_ORG}` may make another.")
    created = None
    if visit.posted:
        with visit.form:
            created = await members.create_org(visit.session, visit.form.given("name"))
    return visit.render("org.html", created=created)


ROUTES = [
    PageRoute("/members", members_page, members.add_member),
    PageRoute("/members/remove", remove_page, members.remove_member, form_only=True),
    PageRoute("/orgs", new_org_page, members.create_org, form_only=True),
]
