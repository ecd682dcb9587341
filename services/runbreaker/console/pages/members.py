"""Members, and the making of further organizations."""

from aiohttp import web

from runbreaker.console.actions import members
from runbreaker.console.context import MEMBER_TAG
from runbreaker.console.display import count
from runbreaker.console.inputs import Form
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.schemas.fields import DEFAULT_ORG


async def members_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            created = await members.add_member(visit.session, visit.form.given("name", "role"))
    present = [each for each in visit.org.members.values() if not each.removed_at]
    return visit.render(
        "members.html",
        page=await visit.page(present, lambda member: (member.created_at, member.id)),
        owners=sum(each.role == "owner" for each in present),
        created=created,
        uncapped=any(
            each.role == "developer" and not any(cap.armed for cap in visit.org.caps_on(MEMBER_TAG, each.id))
            for each in present
        ),
        editor=visit.may(members.add_member),
        founder=visit.may(members.create_org) and visit.member.org_id == DEFAULT_ORG,
    )


async def edit_page(visit: Visit) -> web.Response:
    member = await members.get_member(visit.session, visit.query("id"))
    if member.removed_at:
        return visit.done("/members", "The member is removed.")
    values = {"name": member.name, "role": member.role}
    if visit.posted:
        with visit.form:
            change = Form({name: visit.form[name] for name in values if visit.form.edited(name)})
            _warn_of_losses(visit, member.id, change.get("role"))
            await members.change_member(visit.session, member.id, change)
            return visit.done("/members", "The member is saved." if change else "Nothing was changed.")
    return visit.render("member.html", member=member, values=values)


async def remove_page(visit: Visit) -> web.Response:
    member = await members.get_member(visit.session, visit.query("id"))
    if member.removed_at:
        return visit.done("/members", "The member is removed.")
    whose = "This is you: your" if member.id == visit.member.id else "Their"
    consequence = f"{whose} {'' if member.sso else 'token and '}sign-ins stop working at once."
    if own := _keys_of(visit, member.id):
        consequence += f" What they made as a Developer is revoked: {count(own, 'key')}."
    if added := _webhooks_of(visit, member.id):
        consequence += f" What they added is paused until an Admin resumes it: {count(added, 'webhook')}."
    working = (key for key in visit.org.keys.values() if not key.revoked_at and not key.member_id)
    if left := [visit.key_name(key.id) for key in working if key.tags.get(MEMBER_TAG) == member.id]:
        consequence += f" Keys that an Admin made for them go on working until you revoke them: {', '.join(left)}."
    with_tokens = [
        each.id for each in visit.org.members.values() if each.role == "owner" and not (each.removed_at or each.subject)
    ]
    if with_tokens == [member.id]:
        consequence += " No other Owner has a token, so a fault at the identity provider would lock everyone out."
    if member.sso:
        consequence += " They can sign in again, as a new member, while the identity provider gives them a role."
    return await visit.confirm(
        lambda: members.remove_member(visit.session, member.id),
        question=f"Remove {visit.actor_name(member.id)}?",
        consequence=f"{consequence} Other keys and past changes stay as they are.",
        verb="Remove member",
        back="/members",
        done="The member is removed.",
    )


def _warn_of_losses(visit: Visit, member_id: str, role: str | None) -> None:
    losses = []
    if role == "viewer" and (own := _keys_of(visit, member_id)):
        losses.append(f"revokes {count(own, 'key')} for good")
    if role in ("viewer", "developer") and (added := _webhooks_of(visit, member_id)):
        losses.append(f"pauses {count(added, 'webhook')}")
    if role and losses:
        visit.form.warn_once(role, f"Nothing is saved yet. That role {' and '.join(losses)}. Save again to go ahead.")


def _keys_of(visit: Visit, member_id: str) -> int:
    return sum(key.member_id == member_id and not key.revoked_at for key in visit.org.keys.values())


def _webhooks_of(visit: Visit, member_id: str) -> int:
    return sum(each.added_by == member_id and not visit.org.is_paused(each) for each in visit.org.webhooks.values())


async def orgs_page(visit: Visit) -> web.Response:
    created = None
    if visit.posted:
        with visit.form:
            created = await members.create_org(visit.session, visit.form.given("name"))
    page = await members.list_orgs(visit.session, {"cursor": visit.query("cursor")})
    return visit.render("org.html", created=created, page=page)


ROUTES = [
    PageRoute("/members", members_page, members.add_member, home="/members"),
    PageRoute("/members/edit", edit_page, members.change_member, form_only=True, home="/members"),
    PageRoute("/members/remove", remove_page, members.remove_member, form_only=True, home="/members"),
    PageRoute("/orgs", orgs_page, members.create_org, form_only=True, home="/members"),
]
